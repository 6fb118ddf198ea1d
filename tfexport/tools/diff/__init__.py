"""This package compares two tokenizers on a corpus, and gives statistics and HTML."""
