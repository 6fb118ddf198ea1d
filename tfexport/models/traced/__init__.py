"""The traced graph runs a Keras model's own code, in ops that a stock TF-Serving has."""
