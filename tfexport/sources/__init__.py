"""A name, path or live object becomes a tokenizer pipeline and a KerasHub model."""
