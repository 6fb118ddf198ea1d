"""The memory of large float32 arrays, which NumPy and TensorFlow share.

NumPy asks the system for huge pages and TensorFlow does not, so fresh memory is several times
faster to fill in NumPy.
"""

import ctypes
import gc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

# TensorFlow's kernels abort on a tensor that starts elsewhere.
_ALIGNMENT = 64


def aligned_array(shape: Sequence[int], dtype: Any = np.float32) -> np.ndarray:
    """Uninitialized."""
    size = np.dtype(dtype).itemsize * math.prod(shape)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def shared_tensor(array: np.ndarray) -> tf.Tensor:
    """A tensor on the same memory if that can be, so `array` must not change afterwards."""
    if array.flags.carray and array.dtype == np.float32 and not array.ctypes.data % _ALIGNMENT:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf.constant(array, tf.bfloat16 if array.dtype.name == "bfloat16" else tf.float32)


def return_freed_memory() -> None:
    """glibc keeps freed memory, which the export's other process may need."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
