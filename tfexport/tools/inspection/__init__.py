"""Shows what words mean to a text encoder: their tokens, embeddings and distances."""
