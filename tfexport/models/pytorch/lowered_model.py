"""Holds a captured model's programs as TensorFlow functions over one set of variables."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfexport.models.pytorch.aten.layers import QUERY_CHUNK
from tfexport.models.pytorch.lowering import Tensors, run
from tfexport.models.pytorch.program import CHUNK_TOKENS, Capture, Program
from tfexport.models.tuned.layers import loop

# A decoder's cache, with the tensors that `Capture.cache` describes.
Cache = tuple[tf.Tensor, ...]


class LoweredModel:
    """Runs a `Capture`. Each program is traced once, however many signatures call it."""

    def __init__(self, capture: Capture, weights: Mapping[str, tf.Variable], window: int) -> None:
        self.capture = capture
        self.weights = weights
        # The most tokens of a row that one pass of the decoder takes.
        self.chunk_tokens = CHUNK_TOKENS[capture.stepping]
        is_long = window > QUERY_CHUNK
        self._encoder = self._function(capture.encoder, is_long)
        self._step = self._function(capture.step, is_long and capture.stepping == "no_cache")
        self._head = self._function(capture.head, False)

    def _function(self, program: Program | None, has_long_rows: bool) -> Callable[..., Tensors]:
        """Returns a function that takes at least the program's inputs, by name."""
        types = program.inputs if program else {}
        specs = {name: tf.TensorSpec(shape, dtype) for name, (dtype, shape) in types.items()}

        @tf.function(input_signature=[specs], autograph=False)
        def traced(inputs: Tensors) -> Tensors:
            assert program
            return run(program, self.weights, inputs, has_long_rows)

        def call(**inputs: Any) -> Tensors:
            typed = {name: tf.cast(inputs[name], spec.dtype) for name, spec in specs.items()}
            return traced(
                {name: tf.ensure_shape(x, specs[name].shape) for name, x in typed.items()}
            )

        return call

    @property
    def width(self) -> int:
        """Returns the size of the hidden states that `embed` gives."""
        program = self.capture.encoder or self.capture.step
        assert program
        return program.last_size("hidden")

    def encode(self, ids: tf.Tensor, mask: tf.Tensor, segments: tf.Tensor | None = None) -> Tensors:
        """Returns `hidden` `[rows, tokens, width]`, and a classifier's `logits` `[rows, classes]`.

        The arguments are `[rows, tokens]`, with their padding on the right.
        """
        return self._encoder(ids=ids, mask=mask, segments=segments)

    def logits(self, hidden: tf.Tensor) -> tf.Tensor:
        """Applies the head to `hidden` `[tokens, width]`, and returns `[tokens, outputs]`."""
        return self._head(head_input=hidden[None])["logits"][0]

    def empty_cache(self, rows: tf.Tensor | int) -> Cache:
        """Returns the cache of rows that have no token yet."""
        sizes = {"rows": rows, "past": 0, "source": 0}
        return tuple(
            tf.zeros([sizes.get(axis, axis) for axis in axes], dtype)  # type: ignore[arg-type]
            for dtype, axes in self.capture.cache
        )

    def with_source(self, cache: Cache, ids: tf.Tensor, mask: tf.Tensor) -> Cache:
        """Runs the encoder on `ids` and `mask` `[rows, source]`, and puts that into `cache`."""
        return _updated(cache, self.encode(ids, mask))

    def step(
        self, ids: tf.Tensor, past_mask: tf.Tensor, source_mask: tf.Tensor, cache: Cache
    ) -> tuple[tf.Tensor, Cache]:
        """Runs `ids` `[rows, tokens]`, and returns `[rows, tokens, width]` and the new cache.

        `past_mask` is `[rows, past]`, with its padding on the left. `source_mask` is
        `[rows, source]`, which is empty if there is no encoder.
        """
        tensors = {f"cache_{index}": tensor for index, tensor in enumerate(cache)}
        outputs = self._step(ids=ids, past_mask=past_mask, source_mask=source_mask, **tensors)
        return outputs["hidden"], _updated(cache, outputs)

    def prefill(
        self, ids: tf.Tensor, source_mask: tf.Tensor, cache: Cache
    ) -> tuple[tf.Tensor, Cache]:
        """Does as `step` for the first `ids` `[rows, tokens]` of rows, a chunk at a time."""
        assert self.capture.step
        rows, length = tf.unstack(tf.shape(ids))

        def next_chunk(hidden: tf.Tensor, cache: Cache) -> tuple[tf.Tensor, Cache]:
            start = tf.shape(hidden)[1]
            chunk = ids[:, start : start + self.chunk_tokens]
            new_hidden, cache = self.step(
                chunk, tf.ones([rows, start], tf.bool), source_mask, cache
            )
            return tf.concat([hidden, new_hidden], 1), cache

        empty = tf.zeros([rows, 0, self.capture.step.last_size("hidden")])
        return loop(lambda hidden, _: tf.shape(hidden)[1] < length, next_chunk, empty, cache)


def _updated(cache: Sequence[tf.Tensor], outputs: Tensors) -> Cache:
    return tuple(outputs.get(f"cache_{index}", tensor) for index, tensor in enumerate(cache))
