"""These write a bundle: the images, Compose file and Kubernetes manifests for some models."""
