"""This package turns a model's weights into a graph, which is either tuned or traced."""
