"""The only package that touches private names of Keras and KerasHub."""
