"""Serving exports on TF-Serving or in Python, and writing bundles that deploy them."""
