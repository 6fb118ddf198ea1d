"""Runs a traced model's reference: the same Keras model, in Python and one row at a time."""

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
    """Implements `Forward` by calling eagerly the Keras model that the export traces."""

    network: TracedNetwork
    template: InputTemplate

    def encode(self, rows: Sequence[Features]) -> list[Features]:
        """Returns each row's `hidden` states, `[tokens, width]`.

        A head adds `logits` or `probabilities`, `[classes]`, or `sentence_embedding`, `[width]`.
        """
        return [self._encode(row) for row in rows]

    def _encode(self, row: Features) -> Features:
        """Returns what `encode` does, for one row."""
        network = self.network
        size = len(row["token_ids"])
        width, pad_id = self.template.length, self.template.pad_id
        is_cheap = width <= _PADDED_WINDOW and not network.generates
        padding = width - size if is_cheap or network.needs_padding(width, pad_id) else 0
        inputs = {}
        for name, values in row.items():
            pad_value = pad_id if name == "token_ids" else 0
            inputs[name] = tf.pad([values], [[0, 0], [0, padding]], constant_values=pad_value)
        hidden, head_output = network.run(inputs)
        result = {"hidden": np.asarray(hidden, np.float32)[0, :size]}
        if network.classifier:
            output_name = "logits" if network.final_activation == "linear" else "probabilities"
            result[output_name] = head_output.numpy()[0]
        elif network.sentence:
            result["sentence_embedding"] = head_output.numpy()[0]
        return result

    def next_tokens(self, rows: Sequence[Features], counts: Sequence[int]) -> list[np.ndarray]:
        """Returns the log-probabilities `[count, vocabulary]` after each row's last tokens."""
        logprobs = []
        for row, count in zip(rows, counts, strict=True):
            inputs = {name: tf.constant(values[None]) for name, values in row.items()}
            logprobs.append(log_softmax(self.network.logits(inputs).numpy()[0, -count:]))
        return logprobs


class CustomForward(TracedForward):
    """Serves as the reference of a subclass, whose `generate` may differ from its `call`."""

    def generation_steps(self, rows: Sequence[Features], counts: Sequence[int]) -> list[np.ndarray]:
        """Returns what `next_tokens` does, `[count, vocabulary]`, from the steps of `generate`."""
        return [self._steps(row, count) for row, count in zip(rows, counts, strict=True)]

    def _steps(self, row: Features, count: int) -> np.ndarray:
        """Returns one row's `[count, vocabulary]`, from a sampler that only records each step."""
        # The added column is where the last step would put its token.
        ids = tf.pad([row.get("decoder_ids", row["token_ids"])], [[0, 0], [0, 1]])
        first = ids.shape[1] - count
        logprobs = []
        encoder_tokens = None
        if "decoder_ids" in row:
            encoder_tokens = TokenRows.from_padded([row["token_ids"]], [len(row["token_ids"])])

        def sampler(next: Callable[..., Any], prompt: tf.Tensor, cache: Any, **_: Any) -> tf.Tensor:
            """Steps through `prompt`, `[1, tokens]`, and returns it unchanged."""
            for position in range(first, first + count):
                logits, _, cache = next(prompt, cache, tf.constant(position))
                logprobs.append(log_softmax(logits.numpy()[0]))
            return prompt

        inputs = step_inputs(ids, tf.sequence_mask([first], ids.shape[1]), encoder_tokens)
        run_step(self.network.model, inputs, sampler)
        return np.stack(logprobs)
