"""A reference runs a tokenizer or a model in Python, for an export to be compared with."""
