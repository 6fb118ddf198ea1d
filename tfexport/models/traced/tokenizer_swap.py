"""While a user's model is traced, its tokenizers run as ours, and its padding is watched."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, reduce
from typing import Any, NamedTuple
from unittest.mock import patch

import keras_hub
import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.eager.polymorphic_function.autograph_util import py_func_from_autograph
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

from tfexport.errors import UnsupportedError
from tfexport.models.traced.padding import PaddingProbe
from tfexport.ops.ragged import Ragged, lengths_of, to_dense

_call_function = Function.__call__
_without_autograph = tf.autograph.experimental.do_not_convert
_PACKERS = (keras_hub.layers.StartEndPacker, keras_hub.layers.MultiSegmentPacker)


class Replacement(NamedTuple):
    """Holds our tokenizer for one of the model's layers, and how that layer shapes its ids."""

    layer: Any
    # Turns texts, `[rows]`, into their ids end to end and the row splits, `[rows + 1]`.
    ids: Callable[[tf.Tensor], Ragged]
    dtype: str
    # Whether rows are padded at all, and to what width if not the longest.
    is_dense: bool
    width: int | None
    pad_id: int


class TokenizerSwap:
    """Puts our tokenizers in the place of a model's own for one trace, and tracks truncation."""

    def __init__(self, rows: tf.Tensor, trims: bool, probe: PaddingProbe | None = None) -> None:
        """`rows` is the batch size, a scalar. With `trims`, rows are padded only to the longest."""
        self._rows = rows
        self._trims = trims
        self._probe = probe
        # Whether a layer pads to a length of its own, and whether one pads to the longest row.
        self.pads_to_length = self.pads_to_longest = False
        self._truncations = [tf.zeros([rows], tf.bool)]

    @property
    def truncated(self) -> tf.Tensor:
        """Tells for each row, `[rows]`, whether any of its texts was truncated."""
        return reduce(tf.logical_or, self._truncations)

    def record_truncation(self, was_cut: tf.Tensor) -> None:
        """Records which texts were truncated.

        `was_cut` is `[rows]`, or `[n * rows]` if the model tokenizes `n` texts of each row at once.
        """
        was_cut = tf.reshape(was_cut, [-1])
        row = tf.range(tf.size(was_cut)) % self._rows
        cuts_per_row = tf.math.unsorted_segment_sum(tf.cast(was_cut, tf.int32), row, self._rows)
        self._truncations.append(cuts_per_row > 0)

    def trimmed(self, padded: Any, lengths: tf.Tensor) -> Any:
        """Cuts `padded` down to the longest of `lengths`, `[rows]`, if this swap trims.

        `padded` is a tensor `[rows, tokens]`, or a structure of them.
        """
        self.pads_to_length = True
        if not self._trims:
            return padded
        width = self._width(lengths)
        return self._watched(tf.nest.map_structure(lambda rows: rows[:, :width], padded))

    def _width(self, lengths: tf.Tensor) -> tf.Tensor:
        """Returns the width, a scalar, for rows of these `lengths`, `[rows]`."""
        longest = tf.maximum(tf.reduce_max(lengths), 1)
        return self._probe.width(longest) if self._probe else longest

    def _watched(self, padded: Any) -> Any:
        """Shows `padded`, `[rows, tokens]`, to the probe if there is one, and returns it."""
        if self._probe:
            self._probe.watch(padded)
        return padded

    @contextmanager
    def applied(self, layers: Sequence[Any], replacements: Sequence[Replacement]) -> Iterator[None]:
        """Patches the tokenizers and the packers for a block, and then leaves each as it was.

        `layers` are all that the model and its preprocessor hold.
        """
        with ExitStack() as stack:
            # A `tf.function` in the model may hold a trace of the old tokenizer, or ask for XLA.
            stack.enter_context(_functions_inlined(True))
            stack.enter_context(patch.object(Function, "__call__", _call_with_autograph))
            for replacement in replacements:
                tokenize = _without_autograph(partial(self._tokenize, replacement))
                stack.enter_context(
                    patch.dict(vars(replacement.layer), call=tokenize, tokenize=tokenize)
                )
            for packer in (layer for layer in layers if isinstance(layer, _PACKERS)):
                pack = _without_autograph(partial(self._pack, packer, packer.call))
                stack.enter_context(patch.dict(vars(packer), call=pack))
            yield

    def paused(self) -> AbstractContextManager[None]:
        """Stops inlining functions, for our own tokenizer, whose functions must stay functions."""
        return _functions_inlined(False)

    def _tokenize(
        self, replacement: Replacement, inputs: Any, **_: Any
    ) -> tf.Tensor | tf.RaggedTensor:
        """Stands in for a tokenizer's `call`.

        Texts `[rows]` or `[rows, 1]` give ids `[rows, tokens]`, and a scalar text gives `[tokens]`.
        """
        text = tf.convert_to_tensor(inputs, tf.string)
        if text.shape[1:] not in ([], [1]):
            raise UnsupportedError(
                f"The layer {replacement.layer.name!r} is given texts of the shape {text.shape}.",
                "Give it one text a row.",
            )
        with self.paused():
            ids, splits = replacement.ids(tf.reshape(text, [-1]))
        lengths = lengths_of(splits)
        if replacement.width:
            self.record_truncation(lengths > replacement.width)
        if replacement.is_dense:
            width = replacement.width or self._width(lengths)
            rows = tf.ensure_shape(
                to_dense(ids, splits, width, replacement.pad_id), [None, replacement.width]
            )
            if not replacement.width:
                self.pads_to_longest = True
                rows = self._watched(rows)
            elif text.shape.rank:
                rows = self.trimmed(rows, lengths)
        else:
            rows = tf.RaggedTensor.from_row_splits(ids, tf.cast(splits, tf.int64), validate=False)
            rows = rows[:, : replacement.width]
        return tf.cast(rows if text.shape.rank else rows[0], replacement.dtype)

    def _pack(self, packer: Any, call: Callable[..., Any], inputs: Any, **options: Any) -> Any:
        """Wraps a packer's `call`, to record truncation and trim its outputs, `[rows, tokens]`."""
        packed = call(inputs, **options)
        segments = tf.nest.flatten(inputs)
        if any(segment.shape.rank != 2 for segment in segments):
            return packed
        num_special_tokens = len(getattr(packer, "sep_value", [])) * (len(segments) - 1)
        if options.get("add_start_value", True):
            num_special_tokens += len(packer.start_value or [])
        if options.get("add_end_value", True):
            num_special_tokens += len(packer.end_value or [])
        lengths = num_special_tokens + sum(map(_row_lengths, segments))
        self.record_truncation(lengths > (options.get("sequence_length") or packer.sequence_length))
        # A language model's preprocessor then drops the last column.
        return self.trimmed(packed, lengths + 1)


def _row_lengths(rows: tf.Tensor | tf.RaggedTensor) -> tf.Tensor:
    """Returns the lengths, `[rows]`, of `rows`, `[rows, tokens]`."""
    if isinstance(rows, tf.RaggedTensor):
        return tf.cast(rows.row_lengths(), tf.int32)
    return tf.fill(tf.shape(rows)[:1], tf.shape(rows)[1])


def _call_with_autograph(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls a `tf.function`, and keeps AutoGraph on if the function is inlined.

    TensorFlow inlines a function as plain Python, in which an `if` cannot test a tensor.
    """
    if tf.config.functions_run_eagerly() and function._autograph:
        # The trace around this one has turned AutoGraph off.
        with ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED):
            return py_func_from_autograph(function.python_function)(*args, **kwargs)
    return _call_function(function, *args, **kwargs)


@contextmanager
def _functions_inlined(inlined: bool) -> Iterator[None]:
    """Sets, for a block, whether a `tf.function` runs as Python inside the current trace."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(inlined)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)
