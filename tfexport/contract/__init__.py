"""What clients and servers rely on: signatures, the manifest, limits, versions. No TensorFlow."""
