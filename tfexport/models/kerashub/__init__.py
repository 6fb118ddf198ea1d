"""These read KerasHub's tokenizers, layers and heads, private names included."""
