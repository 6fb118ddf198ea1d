"""The models, which turn prepared text into ids."""
