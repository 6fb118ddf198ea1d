"""Writes ATen's ops, which are PyTorch's own, in stock TensorFlow ops.

Each function takes the `Call`, and then the op's arguments as its schema lists them, without those
that say how a tensor is stored. Sizes are Python ints or int64 scalars. PyTorch decomposes an op
that is not here, so only add one if an export is refused for it, or if that makes it faster.
"""

from tfexport.models.pytorch.aten import elementwise, indexing, layers, reductions, shapes
from tfexport.models.pytorch.aten.registry import LOWERINGS, Call

__all__ = ["LOWERINGS", "Call", "elementwise", "indexing", "layers", "reductions", "shapes"]
