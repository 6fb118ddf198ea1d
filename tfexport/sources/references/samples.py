"""Makes up inputs for a user's own model from texts. It imports no TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfexport.format.signature_record import Input
from tfexport.sources.references.expected import Answers

_FLOAT_DECIMALS = 3


def sample_rows(
    inputs: Mapping[str, Input], texts: Sequence[str], choices: Mapping[str, Sequence[Any]]
) -> list[Answers]:
    """Returns seeded inputs, a row for each text. An input that has `choices` gets those.

    Other whole numbers are 0 or 1, since they may index a table.
    """
    random = np.random.default_rng(0)
    rows: list[Answers] = [{} for _ in texts]
    for input_index, (name, spec) in enumerate(inputs.items()):
        for row_index, row in enumerate(rows):
            if name in choices:
                chosen = random.choice(np.array(choices[name], object), spec.shape or (1,)).tolist()
                row[name] = chosen if spec.shape else chosen[0]
            elif spec.dtype == "string":
                # Each string input of a row gets another text.
                row[name] = texts[(row_index + input_index) % len(texts)]
            else:
                drawn = np.asarray(random.random(spec.shape))
                decimals = _FLOAT_DECIMALS if "float" in spec.dtype else 0
                row[name] = drawn.round(decimals).astype(spec.dtype).tolist()
    return rows
