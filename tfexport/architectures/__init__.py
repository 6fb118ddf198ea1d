"""One module a family: its config and weight names, in Transformers and in KerasHub."""
