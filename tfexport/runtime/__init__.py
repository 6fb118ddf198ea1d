"""Loading and calling a SavedModel as TF-Serving does. Nothing here imports KerasHub."""
