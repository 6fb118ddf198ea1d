"""These are the parts of `reader.py`. Each reads one section of a pipeline."""
