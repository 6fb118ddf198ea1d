"""Language models in stock TensorFlow ops."""
