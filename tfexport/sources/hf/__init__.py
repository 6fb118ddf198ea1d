"""These read a folder in Hugging Face's formats."""
