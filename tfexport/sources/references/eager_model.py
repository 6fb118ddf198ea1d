"""Runs tfexport's own forward pass eagerly and in one piece, as the reference of last resort.

It shows faults of tracing, saving, loading and the KV cache. It cannot show that a
checkpoint was misread.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import tensorflow as tf

from tfexport.models.tuned.decoder import Decoder
from tfexport.models.tuned.encoder import Encoder
from tfexport.models.tuned.weights import Model, load, release
from tfexport.sources.references.models import Features, log_softmax
from tfexport.tokenizer.framing import TokenRows


@contextmanager
def eager_forward(lazy: Model) -> Iterator["_EagerForward"]:
    """Loads the weights of `lazy`, yields a `Forward` on them, and then releases them."""
    model = load(lazy)
    yield _EagerForward(model)
    release(model)


class _EagerForward:
    def __init__(self, model: Model) -> None:
        self._model = model

    def encode(self, rows: Sequence[Features]) -> list[Features]:
        """Returns each row's `hidden` and any `decoder_hidden`, both `[tokens, width]`."""
        results: list[Features] = []
        for row in rows:
            encoded, decoded = self._run(row)
            if decoded is not None:
                decoded = Decoder(self._model).final(decoded).numpy()
            states = {"hidden": decoded if encoded is None else encoded.numpy()}
            if "decoder_ids" in row:
                states["decoder_hidden"] = decoded
            results.append(states)
        return results

    def next_tokens(self, rows: Sequence[Features], counts: Sequence[int]) -> list[np.ndarray]:
        """Returns the log-probabilities `[count, vocabulary]` after each row's last tokens."""
        last = (self._run(row)[1][-count:] for row, count in zip(rows, counts, strict=True))
        return [log_softmax(Decoder(self._model).logits(states).numpy()) for states in last]

    def _run(self, row: Features) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the encoder's states, and the decoder's before its final norm.

        Each is `[tokens, width]`, or None if that half of the model did not run.
        """
        model = self._model
        encoded = None
        splits = tf.constant([0, len(row["token_ids"])])
        if model.encoder:
            tokens = TokenRows(
                tf.constant(row["token_ids"]), tf.constant(row["segment_ids"]), splits
            )
            encoded = Encoder(model.encoder)(tokens, tf.constant(row["padding_mask"] > 0))
            if "decoder_ids" not in row:
                return encoded, None
        decoder = Decoder(model)
        ids = row.get("decoder_ids", row["token_ids"])
        size = tf.size(ids)
        memory = decoder.memory(encoded, splits) if model.encoder else ()
        cache = decoder.layout.slide(decoder.layout.empty(1, size, memory), tf.constant(0), size)
        positions = tf.range(size)[None]
        return encoded, decoder.forward(ids[None], positions, size[None], cache, is_prefill=True)[0]
