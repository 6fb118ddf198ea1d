"""A KerasHub backbone or task as a reference: its plain forward pass, with no cache."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.models.tuned.spec import Spec
from tfexport.sources.references.models import Features, Forward, log_softmax

# Rows on the two sides of one of these lengths are not padded to one another.
_LENGTH_BOUNDS = (64, 512)


@dataclass(frozen=True)
class KerasForward:
    backbone: Any
    spec: Spec
    # A classifier or a sentence embedder.
    task: Any = None

    def encode(self, rows: Sequence[Features]) -> list[Features]:
        found: list[Features] = [{} for _ in rows]
        for group in self._groups(rows):
            own = [rows[index] for index in group]
            states = _run(self.backbone, own)
            outputs = {self._task_output: _run(self.task, own)["output"]} if self.task else {}
            hidden = next(states[k] for k in _HIDDEN if k in states)
            for place, (index, row) in enumerate(zip(group, own, strict=True)):
                found[index] = {name: values[place] for name, values in outputs.items()}
                found[index]["hidden"] = hidden[place, : len(row["token_ids"])]
                if "decoder_ids" in row:
                    decoded = states["decoder_sequence_output"]
                    found[index]["decoder_hidden"] = decoded[place, : len(row["decoder_ids"])]
        return found

    def next_tokens(self, rows: Sequence[Features], counts: Sequence[int]) -> list[np.ndarray]:
        states = zip(self.encode(rows), counts, strict=True)
        last = np.concatenate([row.get("decoder_hidden", row["hidden"])[-n:] for row, n in states])
        # KerasHub's T5 scales in its task, which a bare backbone lacks.
        logits = self.backbone.token_embedding(last * self.spec.logit_scale, reverse=True)
        return np.split(log_softmax(np.asarray(logits)), np.cumsum(counts)[:-1])

    def _groups(self, rows: Sequence[Features]) -> list[list[int]]:
        """Padding must not carry a row past the length at which LongRoPE changes."""
        sizes = [len(row["token_ids"]) for row in rows]
        bounds = *_LENGTH_BOUNDS, self.spec.short_length or 0
        order = sorted(range(len(rows)), key=sizes.__getitem__)
        return [list(g) for _, g in groupby(order, lambda i: [sizes[i] > x for x in bounds])]

    @property
    def _task_output(self) -> str:
        if hasattr(self.task, "pooling_mode"):
            return "sentence_embedding"
        is_done = self.task.output_dense.activation.__name__ in ("softmax", "sigmoid")
        return "probabilities" if is_done else "logits"


@dataclass(frozen=True)
class MaskedLMForward:
    """A backbone's reference, with the task's own head."""

    body: Forward
    head: Any

    def encode(self, rows: Sequence[Features]) -> list[Features]:
        return self.body.encode(rows)

    def token_logits(self, rows: Sequence[Features]) -> list[np.ndarray]:
        states = (found["hidden"] for found in self.encode(rows))
        return [np.asarray(self.head(x[None], np.arange(len(x))[None]))[0] for x in states]


_HIDDEN = ("output", "sequence_output", "encoder_sequence_output")


def _run(model: Any, rows: Sequence[Features]) -> dict[str, np.ndarray]:
    def padded(name: str) -> tf.Tensor:
        return tf.ragged.stack([row.get(name, np.zeros(1, np.int32)) for row in rows]).to_tensor()

    given = {name: padded(name) for name in ("token_ids", "segment_ids", "padding_mask")}
    given |= {f"encoder_{name}": value for name, value in given.items()}
    decoded = padded("decoder_ids")
    # A decoder is causal, so no token sees the padding after it.
    given |= {"decoder_token_ids": decoded, "decoder_padding_mask": tf.ones_like(decoded)}
    given["vision_mask"] = tf.zeros_like(given["token_ids"])
    inputs = {
        # Any other input is for images, of which there are none.
        name: given[name]
        if name in given
        else tf.zeros([len(rows), *(n or 0 for n in x.shape[1:])])
        for name, x in model.input.items()
    }
    # Keras warns of a softmax over one value, which is what a text of one token gives.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        result = model(inputs, training=False)
    result = result if isinstance(result, dict) else {"output": result}
    return {name: np.asarray(value) for name, value in result.items()}
