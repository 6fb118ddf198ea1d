"""This package says what an export is: its signatures, manifest and limits. No TensorFlow."""
