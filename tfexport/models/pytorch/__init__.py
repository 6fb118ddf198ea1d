"""Serves a Transformers model by tracing PyTorch's own graph.

A subprocess that has PyTorch captures the graph as a `Program` of plain data: `loading.py`,
`wrappers.py`, `capture.py`, `guards.py` and `worker.py`. The other modules import no PyTorch. They
lower the program to stock TensorFlow ops, check it against PyTorch, and serve it.
"""
