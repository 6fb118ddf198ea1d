"""Runs a KerasHub backbone or task as a reference: its plain forward pass, with no cache."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.models.tuned.spec import Spec
from tfexport.sources.references.models import Features, Forward, log_softmax

# Rows are batched in buckets by their length, and these are the bounds between buckets.
_BUCKET_BOUNDS = (64, 512)
# The names under which `_run` may give a backbone's hidden states.
_HIDDEN_NAMES = ("output", "sequence_output", "encoder_sequence_output")


@dataclass(frozen=True)
class KerasForward:
    """Implements `Forward` with a KerasHub backbone, and with its task if there is one."""

    backbone: Any
    spec: Spec
    # A classifier or a sentence embedder.
    task: Any = None

    def encode(self, rows: Sequence[Features]) -> list[Features]:
        """Returns each row's `hidden` and any `decoder_hidden`, both `[tokens, width]`.

        A task adds `logits` or `probabilities`, `[classes]`, or `sentence_embedding`, `[width]`.
        """
        results: list[Features] = [{} for _ in rows]
        for bucket in self._buckets(rows):
            batch = [rows[index] for index in bucket]
            states = _run(self.backbone, batch)
            outputs = {self._task_output: _run(self.task, batch)["output"]} if self.task else {}
            hidden = next(states[name] for name in _HIDDEN_NAMES if name in states)
            for position, (index, row) in enumerate(zip(bucket, batch, strict=True)):
                result = {name: values[position] for name, values in outputs.items()}
                result["hidden"] = hidden[position, : len(row["token_ids"])]
                if "decoder_ids" in row:
                    decoded = states["decoder_sequence_output"]
                    result["decoder_hidden"] = decoded[position, : len(row["decoder_ids"])]
                results[index] = result
        return results

    def next_tokens(self, rows: Sequence[Features], counts: Sequence[int]) -> list[np.ndarray]:
        """Returns the log-probabilities `[count, vocabulary]` after each row's last tokens."""
        states = zip(self.encode(rows), counts, strict=True)
        last = np.concatenate([row.get("decoder_hidden", row["hidden"])[-n:] for row, n in states])
        # KerasHub's T5 scales in its task, which a bare backbone lacks.
        logits = self.backbone.token_embedding(last * self.spec.logit_scale, reverse=True)
        return np.split(log_softmax(np.asarray(logits)), np.cumsum(counts)[:-1])

    def _buckets(self, rows: Sequence[Features]) -> list[list[int]]:
        """Returns the indices of the rows that may be padded to one length, bucket by bucket."""
        lengths = [len(row["token_ids"]) for row in rows]
        # Padding must not carry a row past the length at which LongRoPE changes.
        bounds = *_BUCKET_BOUNDS, self.spec.short_length or 0

        def bucket_of(index: int) -> int:
            return sum(lengths[index] > bound for bound in bounds)

        shortest_first = sorted(range(len(rows)), key=lengths.__getitem__)
        return [list(bucket) for _, bucket in groupby(shortest_first, bucket_of)]

    @property
    def _task_output(self) -> str:
        """Returns the name of what the task gives."""
        if hasattr(self.task, "pooling_mode"):
            return "sentence_embedding"
        gives_probabilities = self.task.output_dense.activation.__name__ in ("softmax", "sigmoid")
        return "probabilities" if gives_probabilities else "logits"


@dataclass(frozen=True)
class MaskedLMForward:
    """Adds a KerasHub masked language model's own head to the reference of its backbone."""

    body: Forward
    head: Any

    def encode(self, rows: Sequence[Features]) -> list[Features]:
        """Returns each row's `hidden` states, `[tokens, width]`."""
        return self.body.encode(rows)

    def token_logits(self, rows: Sequence[Features]) -> list[np.ndarray]:
        """Returns each row's logits, `[tokens, vocabulary]`."""
        logits = []
        for outputs in self.encode(rows):
            hidden = outputs["hidden"]
            positions = np.arange(len(hidden))
            logits.append(np.asarray(self.head(hidden[None], positions[None]))[0])
        return logits


def _run(model: Any, rows: Sequence[Features]) -> dict[str, np.ndarray]:
    """Calls `model` on the rows as one padded batch, and returns its outputs, `[rows, ...]`."""

    def padded(name: str) -> tf.Tensor:
        """Returns one feature of all rows, `[rows, longest]`. A row that lacks it gets a 0."""
        return tf.ragged.stack([row.get(name, np.zeros(1, np.int32)) for row in rows]).to_tensor()

    text_inputs = {name: padded(name) for name in ("token_ids", "segment_ids", "padding_mask")}
    text_inputs |= {f"encoder_{name}": value for name, value in text_inputs.items()}
    decoder_ids = padded("decoder_ids")
    # A decoder is causal, so no token sees the padding after it.
    text_inputs |= {
        "decoder_token_ids": decoder_ids,
        "decoder_padding_mask": tf.ones_like(decoder_ids),
    }
    text_inputs["vision_mask"] = tf.zeros_like(text_inputs["token_ids"])
    inputs = {}
    for name, spec in model.input.items():
        if name in text_inputs:
            inputs[name] = text_inputs[name]
        else:
            # Any other input is for images, of which there are none.
            inputs[name] = tf.zeros([len(rows), *(size or 0 for size in spec.shape[1:])])
    # Keras warns of a softmax over one value, which is what a text of one token gives.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        result = model(inputs, training=False)
    result = result if isinstance(result, dict) else {"output": result}
    return {name: np.asarray(value) for name, value in result.items()}
