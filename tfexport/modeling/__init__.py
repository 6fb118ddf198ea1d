"""One transformer in stock TensorFlow ops, built from a spec."""
