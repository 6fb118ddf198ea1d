"""How two tokenizers differ on a corpus: the comparison, its statistics and its HTML."""
