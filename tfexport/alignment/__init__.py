"""Which tokens of two tokenizers cover the same text."""
