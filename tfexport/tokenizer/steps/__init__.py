"""These steps prepare text for a tokenizer's model. Each takes a `Text` and returns one."""
