"""A traced model's reference: the same Keras model, called in Python on one row at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.models.traced.network import TracedNetwork
from tfexport.models.traced.stepper import run_step, step_inputs
from tfexport.sources.references.models import Features, log_softmax
from tfexport.tokenizer.framing import TokenRows
from tfexport.tokenizer.input_template import InputTemplate

# Up to this window, rows are padded as the preprocessor pads them, whether or not that matters.
_PADDED_WINDOW = 512


@dataclass(frozen=True)
class TracedForward:
    network: TracedNetwork
    template: InputTemplate

    def encode(self, rows: Sequence[Features]) -> list[Features]:
        return [self._encode(row) for row in rows]

    def _encode(self, row: Features) -> Features:
        network, size = self.network, len(row["token_ids"])
        width, pad_id = self.template.length, self.template.pad_id
        is_cheap = width <= _PADDED_WINDOW and not network.generates
        more = width - size if is_cheap or network.needs_padding(width, pad_id) else 0
        given = {
            name: tf.pad([ids], [[0, 0], [0, more]], constant_values=pad_id * (name == "token_ids"))
            for name, ids in row.items()
        }
        hidden, own = network.run(given)
        found = {"hidden": np.asarray(hidden, np.float32)[0, :size]}
        if network.classifier:
            found["logits" if network.ending == "linear" else "probabilities"] = own.numpy()[0]
        elif network.sentence:
            found["sentence_embedding"] = own.numpy()[0]
        return found

    def next_tokens(self, rows: Sequence[Features], counts: Sequence[int]) -> list[np.ndarray]:
        batches = ({name: tf.constant(ids[None]) for name, ids in row.items()} for row in rows)
        logits = map(self.network.logits, batches)
        return [log_softmax(x.numpy()[0, -n:]) for x, n in zip(logits, counts, strict=True)]


class CustomForward(TracedForward):
    """For a subclass, whose `generate` may go another way than its `call`."""

    def generation_steps(self, rows: Sequence[Features], counts: Sequence[int]) -> list[np.ndarray]:
        """As `next_tokens`, from the steps of `generate`."""
        return [self._steps(row, count) for row, count in zip(rows, counts, strict=True)]

    def _steps(self, row: Features, count: int) -> np.ndarray:
        ids, tables = tf.pad([row.get("decoder_ids", row["token_ids"])], [[0, 0], [0, 1]]), []
        first, source = ids.shape[1] - count, None
        if "decoder_ids" in row:
            source = TokenRows.from_padded([row["token_ids"]], [len(row["token_ids"])])

        def sampler(next: Callable[..., Any], prompt: tf.Tensor, cache: Any, **_: Any) -> tf.Tensor:
            for at in range(first, first + count):
                logits, _, cache = next(prompt, cache, tf.constant(at))
                tables.append(log_softmax(logits.numpy()[0]))
            return prompt

        inputs = step_inputs(ids, tf.sequence_mask([first], ids.shape[1]), source)
        run_step(self.network.model, inputs, sampler)
        return np.stack(tables)
