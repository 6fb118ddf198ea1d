"""Computes hidden states for any number of rows in bounded memory, with an encoder or a decoder."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import tensorflow as tf

from tfexport.models.decoding.prefill import prefill
from tfexport.models.tuned.decoder import Decoder
from tfexport.models.tuned.encoder import Encoder
from tfexport.models.tuned.heads import pool
from tfexport.models.tuned.weights import Model, Pooling
from tfexport.ops.batching.columns import argsort_descending
from tfexport.ops.ragged import lengths_of, select, to_dense
from tfexport.tokenizer.framing import TokenRows

# A decoder runs this many tokens in one pass.
_DECODER_CHUNK = 512

# The results of the groups so far: an array for each pooling, and one for the tokens' states.
_Arrays = tuple[dict[Pooling, tf.TensorArray], tf.TensorArray]

# A further pass costs about as much as this many tokens of padding.
_PASS_TOKENS = 24


class HiddenStates(NamedTuple):
    """Holds the hidden states of the rows that have tokens, longest row first."""

    # Each of those rows' index in the input, `[rows]`.
    order: tf.Tensor
    # The pooled states `[rows, width]`, for each pooling.
    pools: dict[Pooling, tf.Tensor]
    # Every token's state `[tokens, width]`, or `[0, width]` if they were not asked for.
    tokens: tf.Tensor


class RowEncoder(Protocol):
    """Runs a model over one group of rows."""

    # This bounds a group's rows times the longest of them.
    group_tokens: int
    # How many groups may run side by side.
    groups_at_once: int
    # A row may join a group if it is at least this share of the longest.
    min_fill: float
    # The size of a hidden state.
    width: int

    def __call__(
        self, rows: TokenRows, visible: tf.Tensor
    ) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor | None]:
        """Returns the hidden states `[tokens, width]`. `visible` `[tokens]` is the attention mask.

        A traced model returns a pair, with the output of its head `[rows, outputs]` or None.
        """


def row_encoder(model: Model, decoder_start_id: int | None = None) -> RowEncoder:
    """Returns what computes the model's hidden states.

    A sequence-to-sequence model gives its encoder's states. With `decoder_start_id` it gives its
    decoder's, over each row shifted right.
    """
    if model.encoder and decoder_start_id is None:
        return Encoder(model.encoder)
    return _DecoderAsEncoder(model, decoder_start_id)


def hidden_states(
    forward: RowEncoder,
    rows: TokenRows,
    keep_tokens: tf.Tensor | bool,
    poolings: Collection[Pooling] = (),
    masked_id: int = -1,
    head_output_width: int = 0,
) -> HiddenStates:
    """Runs the rows in groups of like length. No token attends to `masked_id`.

    `keep_tokens`, a scalar, says whether to return every token's state. `head_output_width` is the
    width of the pooling "own", which is the output of a traced model's head.
    """
    lengths = lengths_of(rows.splits)
    order = argsort_descending(lengths)[: tf.reduce_sum(tf.cast(lengths > 0, tf.int32))]

    def next_group(
        start: tf.Tensor, array_index: tf.Tensor, arrays: _Arrays
    ) -> tuple[tf.Tensor, tf.Tensor, _Arrays]:
        max_rows = tf.maximum(forward.group_tokens // lengths[order[start]], 1)
        indices = order[start : start + max_rows]
        if forward.min_fill:
            longest = lengths[order[start]]
            padding = tf.cast(longest - tf.gather(lengths, indices), tf.float32)
            is_close = padding <= (1 - forward.min_fill) * tf.cast(longest, tf.float32)
            is_cheap = tf.cumsum(padding) <= _PASS_TOKENS
            indices = select(indices, is_close | is_cheap)
        group = rows.take(indices)
        visible = tf.not_equal(group.ids, masked_id)
        outputs = forward(group, visible)
        hidden, head_output = outputs if isinstance(outputs, tuple) else (outputs, None)
        pools = {
            kind: head_output if kind == "own" else pool(kind, hidden, group.splits, visible)
            for kind in poolings
        }
        token_states = hidden[: tf.where(keep_tokens, tf.size(visible), 0)]
        arrays = tf.nest.map_structure(
            lambda array, part: array.write(array_index, part), arrays, (pools, token_states)
        )
        return start + tf.size(indices), array_index + 1, arrays

    pool_arrays = {
        kind: _new_array(head_output_width if kind == "own" else forward.width)
        for kind in sorted(poolings)
    }
    _, _, arrays = tf.while_loop(
        lambda start, *_: start < tf.size(order),
        next_group,
        (0, 1, (pool_arrays, _new_array(forward.width))),
        parallel_iterations=forward.groups_at_once,
    )
    return HiddenStates(order, *tf.nest.map_structure(lambda array: array.concat(), arrays))


def _new_array(width: int) -> tf.TensorArray:
    """Returns an array whose first element is `[0, width]`, so that it can always be joined."""
    array = tf.TensorArray(
        tf.float32, size=1, dynamic_size=True, infer_shape=False, element_shape=[None, width]
    )
    return array.write(0, tf.zeros([0, width]))


@dataclass
class PaddedEncoder:
    """Implements `RowEncoder` with a traced model, which takes its rows padded."""

    # It takes `token_ids`, `padding_mask` and `segment_ids`, each `[rows, tokens]`.
    encode: Callable[[dict[str, tf.Tensor]], tuple[tf.Tensor, tf.Tensor | None]]
    width: int
    pad_id: int
    # The length that every row is padded to, or None for that of the longest row.
    length: int | None
    group_tokens: int
    groups_at_once: int = 2
    min_fill: float = 0

    def __call__(self, rows: TokenRows, visible: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns the states `[tokens, width]`, and the head's output `[rows, own_width]` if any.

        `visible`, `[tokens]`, is false for the tokens that no other may attend to.
        """
        is_token = tf.sequence_mask(lengths_of(rows.splits), self.length)
        columns = tf.shape(is_token)[1]
        flat = {"segment_ids": rows.segments, "padding_mask": tf.cast(visible, tf.int32)}
        features = {name: to_dense(values, rows.splits, columns) for name, values in flat.items()}
        features["token_ids"] = to_dense(rows.ids, rows.splits, columns, self.pad_id)
        features = {name: tf.ensure_shape(x, [None, self.length]) for name, x in features.items()}
        hidden, head_output = self.encode(features)
        flat_hidden = tf.cast(tf.gather_nd(hidden, tf.where(is_token)), tf.float32)
        return flat_hidden, None if head_output is None else tf.cast(head_output, tf.float32)


class _DecoderAsEncoder:
    """Implements `RowEncoder` with a decoder."""

    group_tokens = 2048
    groups_at_once = 1
    min_fill = 0.0

    def __init__(self, model: Model, start_id: int | None) -> None:
        self._decoder = Decoder(model)
        self._encoder = Encoder(model.encoder) if model.encoder else None
        self._start_id = start_id
        self.width = self._decoder.width

    def __call__(self, rows: TokenRows, visible: tf.Tensor) -> tf.Tensor:
        """Returns the last hidden state `[tokens, width]` of `rows`, which come longest first."""
        decoder = self._decoder
        lengths = lengths_of(rows.splits)
        inside = tf.sequence_mask(lengths)
        token_index = tf.where(inside, rows.splits[:-1, None] + tf.range(lengths[0]), 0)
        ids = tf.gather(rows.ids, token_index)
        memory: tuple[tf.Tensor, ...] = ()
        if self._encoder:
            memory = decoder.memory(self._encoder(rows, visible), rows.splits)
            ids = tf.pad(ids, [[0, 0], [1, 0]], constant_values=self._start_id)

        def append_chunk(
            chunk: tf.Tensor, start: tf.Tensor, end: tf.Tensor, hidden: tf.Tensor
        ) -> tf.Tensor:
            num_ended = tf.size(lengths) - tf.shape(chunk)[0]
            return tf.concat([hidden, tf.pad(chunk, [[0, num_ended], [0, 0], [0, 0]])], 1)

        empty = tf.zeros([tf.size(lengths), 0, decoder.width])
        _, hidden = prefill(decoder, ids, lengths, _DECODER_CHUNK, append_chunk, empty, memory)
        return decoder.final(tf.gather_nd(hidden, tf.where(inside)))
