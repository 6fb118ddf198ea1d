"""This package reads a folder in Hugging Face's formats."""
