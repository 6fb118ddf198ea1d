"""This package writes a bundle: the images, Compose file and Kubernetes manifests for models."""
