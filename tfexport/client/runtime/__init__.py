"""These load and call a SavedModel as TF-Serving does. Nothing here imports KerasHub."""
