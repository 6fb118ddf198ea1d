"""The parts of `reader.py`: each reads one section of a pipeline."""
