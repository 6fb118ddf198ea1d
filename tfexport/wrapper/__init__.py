"""`exportable()`: KerasHub tokenizers and preprocessors for the user's own SavedModel."""
