"""Any Keras model, traced from its own code into ops that a stock TF-Serving runs."""
