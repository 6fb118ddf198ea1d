"""Inputs for a user's own model, made up from texts. This imports no TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfexport.format.signatures import Input
from tfexport.sources.references.expected import Answers


def sample_rows(
    inputs: Mapping[str, Input], texts: Sequence[str], choices: Mapping[str, Sequence[Any]]
) -> list[Answers]:
    """Returns seeded inputs, a row for each text. An input that has `choices` gets those.

    Other whole numbers are 0 or 1, since they may index a table.
    """
    random, rows = np.random.default_rng(0), [dict[str, Any]() for _ in texts]
    for place, (name, spec) in enumerate(inputs.items()):
        for index, row in enumerate(rows):
            if name in choices:
                row[name] = random.choice(
                    np.array(choices[name], object), spec.shape or (1,)
                ).tolist()
                row[name] = row[name] if spec.shape else row[name][0]
            elif spec.dtype == "string":
                row[name] = texts[(index + place) % len(texts)]
            else:
                drawn = np.asarray(random.random(spec.shape))
                row[name] = drawn.round(3 * ("float" in spec.dtype)).astype(spec.dtype).tolist()
    return rows
