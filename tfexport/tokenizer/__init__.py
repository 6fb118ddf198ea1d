"""A tokenizer pipeline becomes a description, and the description becomes stock TensorFlow ops."""
