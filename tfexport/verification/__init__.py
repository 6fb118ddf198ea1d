"""Loads an export as TF-Serving does, and runs the checks of its tasks."""
