"""This is the tuned graph: one transformer in stock TensorFlow ops, built from a spec."""
