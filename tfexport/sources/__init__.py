"""This package turns a name, a path or a live object into a `ModelBundle`."""
