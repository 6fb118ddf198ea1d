"""These are the parts that several signatures are built from."""
