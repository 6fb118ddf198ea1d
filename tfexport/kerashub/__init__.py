"""Reads KerasHub's tokenizers and layers, private names included."""
