"""How far rounding may move an export's numbers from the reference's. It never moves an id."""

from typing import NamedTuple


class Rounding(NamedTuple):
    # For values up to 1. It grows with a vector's largest value.
    values: float
    # For a logit or a log-probability.
    logits: float


FLOAT32 = Rounding(1e-4, 1e-3)
# GPUs multiply float32 as TensorFloat-32, which has 10 bits of mantissa. bfloat16 has 7.
GPU = Rounding(1e-2, 1e-1)
BFLOAT16 = Rounding(8e-2, 8e-1)
