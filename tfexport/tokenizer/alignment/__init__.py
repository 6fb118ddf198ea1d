"""Finds which tokens of two tokenizers cover the same text."""
