"""These load an export as TF-Serving does, and run the checks of its signatures."""
