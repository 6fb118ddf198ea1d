"""Records what a user's own model gives in Python, and checks that such answers can be served."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfexport.errors import UnsupportedError
from tfexport.format.payloads import Tensors, tensors_of
from tfexport.format.signature_record import Input
from tfexport.sources.references.expected import Answers

# Runs a model on a batch, from its inputs by name to its outputs by name.
Call = Callable[[Mapping[str, tf.Tensor]], Mapping[str, tf.Tensor]]

# So many values of each output are compared, spread evenly over it.
_SAMPLED_VALUES = 512
# A batch that is only run to compare with may hold this many values in one output.
_MOST_VALUES = 2**26


def batch_of(inputs: Mapping[str, Input], rows: Sequence[Answers]) -> Tensors:
    """Stacks the rows into one array for each input, `[rows, ...]`."""
    return tensors_of(inputs, {name: [row[name] for row in rows] for name in inputs})


def tensors_for(inputs: Mapping[str, Input], rows: Sequence[Answers]) -> dict[str, tf.Tensor]:
    """Stacks the rows into one TensorFlow tensor for each input, `[rows, ...]`."""
    batch = batch_of(inputs, rows)
    return {name: tf.constant(values, inputs[name].dtype) for name, values in batch.items()}


def run_batch(call: Call, inputs: Mapping[str, Input], rows: Sequence[Answers]) -> Tensors:
    """Runs `call` on the rows as one batch, and returns its outputs as arrays, `[rows, ...]`."""
    return {name: np.asarray(value) for name, value in call(tensors_for(inputs, rows)).items()}


def answer_of(outputs: Tensors, row: int) -> Answers:
    """Returns one row of each output, `[rows, ...]`, as its shape and a sample of its values."""
    answer = {}
    for name, values in outputs.items():
        flat = np.ravel(values[row : row + 1])
        indices = np.linspace(0, flat.size - 1, min(flat.size, _SAMPLED_VALUES)).astype(int)
        sample = flat[indices].tolist()
        answer[name] = {
            "shape": list(values.shape[1:]),
            "values": [x.decode(errors="replace") if isinstance(x, bytes) else x for x in sample],
        }
    return answer


def first_difference(got: Answers, wanted: Answers, tolerance: float) -> str | None:
    """Returns the name of the first output that differs. `tolerance` is for values up to 1."""
    for name, wanted_output in wanted.items():
        got_values, wanted_values = np.array(got[name]["values"]), np.array(wanted_output["values"])
        if got[name]["shape"] != wanted_output["shape"]:
            return name
        if wanted_values.dtype.kind != "f":
            is_equal = got_values.tolist() == wanted_values.tolist()
        else:
            largest = np.abs(wanted_values[np.isfinite(wanted_values)]).max(initial=1)
            is_equal = np.allclose(
                got_values, wanted_values, rtol=0, atol=tolerance * largest, equal_nan=True
            )
        if not is_equal:
            return name
    return None


def max_batch_rows(answer: Answers, most_values: int = _MOST_VALUES) -> int:
    """Returns how many rows like `answer` a batch can have, within `most_values` output values."""
    values_per_row = sum(int(np.prod(output["shape"])) for output in answer.values())
    return most_values // max(1, values_per_row)


def require_batch_axis(outputs: Tensors, rows: int) -> None:
    """Raises `UnsupportedError` unless every output is `[rows, ...]`."""
    for name, values in outputs.items():
        if values.shape[:1] != (rows,):
            raise UnsupportedError(
                f"The output {name!r} has no batch axis: for a batch of {rows}, its shape is "
                f"{values.shape}.",
                "Give every output one row for each text, on its first axis.",
            )


def require_independent_rows(together: Tensors, alone: Sequence[Answers], tolerance: float) -> None:
    """Raises `UnsupportedError` if a row's answer in a batch differs from its answer alone.

    `together` holds the batch's outputs, `[rows, ...]`, and `alone` each row's `answer_of`.
    """
    require_batch_axis(together, len(alone))
    for row, wanted in enumerate(alone):
        got = answer_of(together, row)
        if name := first_difference(got, wanted, tolerance):
            what = "shape" if got[name]["shape"] != wanted[name]["shape"] else "value"
            raise UnsupportedError(
                f"The {what} of the output {name!r} depends on the other rows of the batch, so a "
                "caller's answer would too.",
                "Pad texts to a fixed length, or mask the padding; and let no layer reduce over "
                "the batch in inference.",
            )
