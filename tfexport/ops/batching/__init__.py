"""Gathers concurrent requests into batches inside the graph, with no help from the server."""
