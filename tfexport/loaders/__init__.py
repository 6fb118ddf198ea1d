"""A name, a path or a live object becomes a `ModelBundle`."""
