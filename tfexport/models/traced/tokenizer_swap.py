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
from tfexport.ops.ragged import Runs, lengths_of, to_dense

_call_function = Function.__call__
_without_autograph = tf.autograph.experimental.do_not_convert
_PACKERS = (keras_hub.layers.StartEndPacker, keras_hub.layers.MultiSegmentPacker)


class Replacement(NamedTuple):
    """Gives a layer's ids, and says how that layer shapes them."""

    layer: Any
    ids: Callable[[tf.Tensor], Runs]
    dtype: str
    # Whether rows are padded at all, and to what width if not the longest.
    is_dense: bool
    width: int | None
    pad_id: int


class TextSwap:
    """This serves one trace. With `trims`, rows are padded only to the batch's longest."""

    def __init__(self, rows: tf.Tensor, trims: bool, probe: PaddingProbe | None = None) -> None:
        self._rows, self._trims, self._probe = rows, trims, probe
        # Whether a layer pads to a length of its own, and whether one pads to the longest row.
        self.pads_to_length = self.pads_to_longest = False
        self._cuts = [tf.zeros([rows], tf.bool)]

    @property
    def truncated(self) -> tf.Tensor:
        return reduce(tf.logical_or, self._cuts)

    def note(self, was_cut: tf.Tensor) -> None:
        """A model may tokenize several texts of each row as one batch."""
        row = tf.range(tf.size(was_cut := tf.reshape(was_cut, [-1]))) % self._rows
        self._cuts.append(
            tf.math.unsorted_segment_sum(tf.cast(was_cut, tf.int32), row, self._rows) > 0
        )

    def trimmed(self, padded: Any, lengths: tf.Tensor) -> Any:
        self.pads_to_length = True
        if not self._trims:
            return padded
        width = self._width(lengths)
        return self._watched(tf.nest.map_structure(lambda rows: rows[:, :width], padded))

    def _width(self, lengths: tf.Tensor) -> tf.Tensor:
        longest = tf.maximum(tf.reduce_max(lengths), 1)
        return self._probe.width(longest) if self._probe else longest

    def _watched(self, padded: Any) -> Any:
        if self._probe:
            self._probe.watch(padded)
        return padded

    @contextmanager
    def applied(self, layers: Sequence[Any], replacements: Sequence[Replacement]) -> Iterator[None]:
        """`layers` are all that the model and its preprocessor hold. Each is left as it was."""
        with ExitStack() as stack:
            # A `tf.function` in the model may hold a trace of the old tokenizer, or ask for XLA.
            stack.enter_context(_functions_inlined(True))
            stack.enter_context(patch.object(Function, "__call__", _call_with_autograph))
            for one in replacements:
                tokenize = _without_autograph(partial(self._tokenize, one))
                stack.enter_context(patch.dict(vars(one.layer), call=tokenize, tokenize=tokenize))
            for packer in (layer for layer in layers if isinstance(layer, _PACKERS)):
                pack = _without_autograph(partial(self._pack, packer, packer.call))
                stack.enter_context(patch.dict(vars(packer), call=pack))
            yield

    def paused(self) -> AbstractContextManager[None]:
        """For our own tokenizer, whose functions stay functions."""
        return _functions_inlined(False)

    def _tokenize(self, one: Replacement, inputs: Any, **_: Any) -> Any:
        text = tf.convert_to_tensor(inputs, tf.string)
        if text.shape[1:] not in ([], [1]):
            raise UnsupportedError(
                f"The layer {one.layer.name!r} is given texts of the shape {text.shape}. Give it "
                "one text a row."
            )
        with self.paused():
            ids, splits = one.ids(tf.reshape(text, [-1]))
        lengths = lengths_of(splits)
        if one.width:
            self.note(lengths > one.width)
        if one.is_dense:
            width = one.width or self._width(lengths)
            rows = tf.ensure_shape(to_dense(ids, splits, width, one.pad_id), [None, one.width])
            if not one.width:
                self.pads_to_longest, rows = True, self._watched(rows)
            elif text.shape.rank:
                rows = self.trimmed(rows, lengths)
        else:
            rows = tf.RaggedTensor.from_row_splits(ids, tf.cast(splits, tf.int64), validate=False)
            rows = rows[:, : one.width]
        return tf.cast(rows if text.shape.rank else rows[0], one.dtype)

    def _pack(self, packer: Any, call: Callable[..., Any], inputs: Any, **options: Any) -> Any:
        packed, segments = call(inputs, **options), tf.nest.flatten(inputs)
        if any(segment.shape.rank != 2 for segment in segments):
            return packed
        frame = [
            *(packer.start_value or []) * options.get("add_start_value", True),
            *(packer.end_value or []) * options.get("add_end_value", True),
            *getattr(packer, "sep_value", []) * (len(segments) - 1),
        ]
        lengths = len(frame) + sum(map(_row_lengths, segments))
        self.note(lengths > (options.get("sequence_length") or packer.sequence_length))
        # A language model's preprocessor then drops the last column.
        return self.trimmed(packed, lengths + 1)


def _row_lengths(rows: Any) -> tf.Tensor:
    if isinstance(rows, tf.RaggedTensor):
        return tf.cast(rows.row_lengths(), tf.int32)
    return tf.fill(tf.shape(rows)[:1], tf.shape(rows)[1])


def _call_with_autograph(function: Any, *args: Any, **kwargs: Any) -> Any:
    """TensorFlow inlines a function as plain Python, in which an `if` cannot test a tensor."""
    if tf.config.functions_run_eagerly() and function._autograph:
        # The trace around this one has turned AutoGraph off.
        with ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED):
            return py_func_from_autograph(function.python_function)(*args, **kwargs)
    return _call_function(function, *args, **kwargs)


@contextmanager
def _functions_inlined(inlined: bool) -> Iterator[None]:
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(inlined)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)
