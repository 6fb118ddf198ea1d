"""Manages the memory of large float32 arrays, which NumPy and TensorFlow share.

NumPy asks the system for huge pages and TensorFlow does not, so fresh memory is several times
faster to fill in NumPy.
"""

import ctypes
import gc
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

# TensorFlow's kernels abort on a tensor that does not start at a multiple of this many bytes.
_ALIGNMENT = 64


def aligned_array(shape: Sequence[int], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Returns an uninitialized array whose memory `shared_tensor` can share."""
    size = np.dtype(dtype).itemsize * math.prod(shape)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def shared_tensor(array: np.ndarray) -> tf.Tensor:
    """Returns `array` as a tensor of the same shape, in bfloat16 if it is, and else in float32.

    The tensor uses the array's memory where it can, so `array` must not change afterwards.
    """
    is_aligned = array.ctypes.data % _ALIGNMENT == 0
    if array.flags.carray and array.dtype == np.float32 and is_aligned:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf.constant(array, tf.bfloat16 if array.dtype.name == "bfloat16" else tf.float32)


def return_freed_memory() -> None:
    """Makes glibc give freed memory back to the system, for the export's other process to use."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
