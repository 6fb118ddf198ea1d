"""This package builds a version from a source, verifies it and publishes it."""
