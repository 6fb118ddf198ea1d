"""Says how far rounding may move an export's numbers from the reference's. It moves no id."""

from typing import NamedTuple


class Rounding(NamedTuple):
    """Holds the largest absolute differences from the reference that a check lets pass."""

    # The tolerance for a vector of values up to 1. Past 1, it is multiplied by the largest value.
    values: float
    # The tolerance for a logit or a log-probability.
    logits: float


FLOAT32 = Rounding(values=1e-4, logits=1e-3)
# GPUs multiply float32 as TensorFloat-32, which has 10 bits of mantissa. bfloat16 has 7.
GPU = Rounding(values=1e-2, logits=1e-1)
BFLOAT16 = Rounding(values=8e-2, logits=8e-1)
