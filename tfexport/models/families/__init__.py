"""Each file here reads one family of checkpoints for the tuned graph."""
