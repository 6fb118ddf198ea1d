"""What a user's own model gives in Python, and whether such answers can be served at all."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfexport.errors import UnsupportedError
from tfexport.format.signatures import Input, Tensors, tensors_of
from tfexport.sources.references.expected import Answers

Call = Callable[[Mapping[str, tf.Tensor]], Mapping[str, tf.Tensor]]

# So many values of each output are compared, spread evenly over it.
_SAMPLED = 512
# A batch that is only run to compare with may hold this many values in one output.
_MOST_VALUES = 2**26


def batch_of(inputs: Mapping[str, Input], rows: Sequence[Answers]) -> Tensors:
    return tensors_of(inputs, {name: [row[name] for row in rows] for name in inputs})


def tensors_for(inputs: Mapping[str, Input], rows: Sequence[Answers]) -> dict[str, tf.Tensor]:
    return {k: tf.constant(v, inputs[k].dtype) for k, v in batch_of(inputs, rows).items()}


def called(call: Call, inputs: Mapping[str, Input], rows: Sequence[Answers]) -> Tensors:
    return {name: np.asarray(value) for name, value in call(tensors_for(inputs, rows)).items()}


def answer_of(outputs: Tensors, row: int) -> Answers:
    """One row of each output, as its shape and a sample of its values."""
    found = {}
    for name, values in outputs.items():
        flat = np.ravel(values[row : row + 1])
        kept = flat[np.linspace(0, flat.size - 1, min(flat.size, _SAMPLED)).astype(int)].tolist()
        found[name] = {
            "shape": list(values.shape[1:]),
            "values": [x.decode(errors="replace") if isinstance(x, bytes) else x for x in kept],
        }
    return found


def first_difference(got: Answers, wanted: Answers, tolerance: float) -> str | None:
    """The name of an output that differs. `tolerance` is for values up to 1."""
    for name, right in wanted.items():
        a, b = np.array(got[name]["values"]), np.array(right["values"])
        if got[name]["shape"] != right["shape"]:
            return name
        if b.dtype.kind != "f":
            is_equal = a.tolist() == b.tolist()
        else:
            largest = np.abs(b[np.isfinite(b)]).max(initial=1)
            is_equal = np.allclose(a, b, rtol=0, atol=tolerance * largest, equal_nan=True)
        if not is_equal:
            return name
    return None


def rows_at_once(answer: Answers, most_values: int = _MOST_VALUES) -> int:
    return most_values // max(1, sum(int(np.prod(output["shape"])) for output in answer.values()))


def require_batch_axis(outputs: Tensors, rows: int) -> None:
    for name, values in outputs.items():
        if values.shape[:1] != (rows,):
            raise UnsupportedError(
                f"The output {name!r} has no batch axis: for a batch of {rows}, its shape is "
                f"{values.shape}. Give every output one row for each text, on its first axis."
            )


def require_independent_rows(together: Tensors, alone: Sequence[Answers], tolerance: float) -> None:
    require_batch_axis(together, len(alone))
    for row, wanted in enumerate(alone):
        got = answer_of(together, row)
        if name := first_difference(got, wanted, tolerance):
            what = "shape" if got[name]["shape"] != wanted[name]["shape"] else "value"
            raise UnsupportedError(
                f"The {what} of the output {name!r} depends on the other rows of the batch, so a "
                "caller's answer would too. Pad texts to a fixed length, or mask the padding; and "
                "let no layer reduce over the batch in inference."
            )
