"""The reference of last resort: our own forward pass, run eagerly and in one piece.

It shows faults of saving, loading, the graph optimizer and the KV cache. It cannot show that a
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
def own_forward(lazy: Model) -> Iterator["_Forward"]:
    yield _Forward(model := load(lazy))
    release(model)


class _Forward:
    def __init__(self, model: Model) -> None:
        self._model = model

    def encode(self, rows: Sequence[Features]) -> list[Features]:
        found: list[Features] = []
        for row in rows:
            encoded, decoded = self._run(row)
            if decoded is not None:
                decoded = Decoder(self._model).final(decoded).numpy()
            found.append({"hidden": decoded if encoded is None else encoded.numpy()})
            found[-1] |= {"decoder_hidden": decoded} if "decoder_ids" in row else {}
        return found

    def next_tokens(self, rows: Sequence[Features], counts: Sequence[int]) -> list[np.ndarray]:
        last = (self._run(row)[1][-count:] for row, count in zip(rows, counts, strict=True))
        return [log_softmax(Decoder(self._model).logits(states).numpy()) for states in last]

    def _run(self, row: Features) -> tuple[tf.Tensor, tf.Tensor]:
        """The encoder's states, and the decoder's before its final norm. Either may be None."""
        model, encoded, ids = self._model, None, row.get("decoder_ids", row["token_ids"])
        splits = tf.constant([0, len(row["token_ids"])])
        if model.encoder:
            tokens = TokenRows(
                tf.constant(row["token_ids"]), tf.constant(row["segment_ids"]), splits
            )
            encoded = Encoder(model.encoder)(tokens, tf.constant(row["padding_mask"] > 0))
            if "decoder_ids" not in row:
                return encoded, None
        decoder, size = Decoder(model), tf.size(ids)
        cache = decoder.empty_cache(
            1, size, decoder.memory(encoded, splits) if model.encoder else ()
        )
        return encoded, decoder.forward(ids[None], tf.range(size)[None], size[None], cache, size)[0]
