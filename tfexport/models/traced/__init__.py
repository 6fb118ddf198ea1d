"""This is the traced graph: a Keras model's own code, in ops that a stock TF-Serving runs."""
