"""Runs a decoder that was traced from PyTorch for beam search."""

from typing import NamedTuple

import tensorflow as tf

from tfexport.models.pytorch.lowered_model import Cache, LoweredModel
from tfexport.models.pytorch.stepper import Batching, max_batch_tokens, max_request_tokens
from tfexport.ops.ragged import lengths_of, to_dense
from tfexport.tokenizer.framing import TokenRows


class _BeamCache(NamedTuple):
    tensors: Cache
    # This is `[beams, source]`, and empty if the model has no encoder.
    source_mask: tf.Tensor


class TorchBeams:
    """Implements `BeamModel`. Each beam is a row of the model's own cache."""

    shares_sources = False

    def __init__(
        self, model: LoweredModel, batching: Batching, is_seq2seq: bool, parameters: int
    ) -> None:
        self._model = model
        self._is_seq2seq = is_seq2seq
        self.pads_sources = batching.padded_rows
        self.max_batch_tokens = max_batch_tokens(model.capture, parameters)
        self.max_request_tokens = max_request_tokens(model.capture)

    def empty_cache(self) -> _BeamCache:
        return _BeamCache(self._model.empty_cache(0), tf.zeros([0, 0], tf.bool))

    def start(self, sources: TokenRows, capacity: tf.Tensor) -> _BeamCache:
        mask = tf.sequence_mask(lengths_of(sources.splits))
        tensors = self._model.empty_cache(tf.shape(mask)[0])
        if self._is_seq2seq:
            tensors = self._model.with_source(tensors, to_dense(sources.ids, sources.splits), mask)
        return _BeamCache(tensors, mask)

    def forward(
        self, cache: _BeamCache, ids: tf.Tensor, num_cached: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, _BeamCache]:
        """Runs a chunk of `ids` `[beams, tokens]`. See `BeamModel`."""
        chunk = ids[:, num_cached : num_cached + self._model.chunk_tokens]
        past_mask = tf.ones([tf.shape(ids)[0], num_cached], tf.bool)
        hidden, tensors = self._model.step(chunk, past_mask, cache.source_mask, cache.tensors)
        logits = self._model.logits(hidden[:, -1])
        return logits, num_cached + tf.shape(chunk)[1], cache._replace(tensors=tensors)

    def take(self, cache: _BeamCache, rows: tf.Tensor, beams: tf.Tensor) -> _BeamCache:
        tensors = self._gathered(cache.tensors, beams, ("past", "rows", "source"))
        return _BeamCache(tensors, tf.gather(cache.source_mask, beams))

    def reorder(
        self, cache: _BeamCache, beams: tf.Tensor, start: tf.Tensor, end: tf.Tensor
    ) -> _BeamCache:
        return cache._replace(tensors=self._gathered(cache.tensors, beams, ("past", "rows")))

    def _gathered(self, tensors: Cache, beams: tf.Tensor, kinds: tuple[str, ...]) -> Cache:
        """Takes the `beams` of each tensor that grows with one of `kinds`."""
        return tuple(
            tf.gather(tensor, beams, axis=layout.axes.index("rows"))
            if layout.grows_with in kinds
            else tensor
            for tensor, layout in zip(tensors, self._model.capture.cache, strict=True)
        )
