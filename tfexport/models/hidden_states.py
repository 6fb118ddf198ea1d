"""Hidden states of any number of rows in bounded memory, from an encoder or a decoder."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tfexport.models.decoding.prefill import prefill
from tfexport.models.tuned.decoder import Decoder
from tfexport.models.tuned.encoder import Encoder
from tfexport.models.tuned.heads import pool
from tfexport.models.tuned.weights import Model, Pooling
from tfexport.ops.batching.columns import descending
from tfexport.ops.ragged import lengths_of
from tfexport.tokenizer.framing import TokenRows

_DECODER_CHUNK = 512


class HiddenStates(NamedTuple):
    """The rows that have tokens, longest first."""

    order: tf.Tensor
    # [rows, width] for each pooling.
    pools: dict[Pooling, tf.Tensor]
    # [tokens, width], if asked for.
    tokens: tf.Tensor


class RowEncoder(Protocol):
    # Rows times the longest of them in one pass, and how many passes may run side by side.
    group_tokens: int
    groups_at_once: int
    width: int

    def __call__(self, rows: TokenRows, visible: tf.Tensor) -> Any:
        """Hidden states `[tokens, width]`, alone or in a pair with the model's own output."""


def row_encoder(model: Model, decoder_start_id: int | None = None) -> RowEncoder:
    """A sequence-to-sequence model gives its encoder's states, or with `decoder_start_id` its
    decoder's, over each row shifted right.
    """
    is_encoder = model.encoder and decoder_start_id is None
    return Encoder(model.body) if is_encoder else _Decoding(model, decoder_start_id)


def hidden_states(
    forward: RowEncoder,
    rows: TokenRows,
    keep_tokens: tf.Tensor | bool,
    poolings: Collection[Pooling] = (),
    masked_id: int = -1,
    own_width: int = 0,
) -> HiddenStates:
    """Runs the rows in groups of like length. No token attends to `masked_id`.

    `own_width` is that of the pooling "own", which the model does itself.
    """
    lengths = lengths_of(rows.splits)
    order = descending(lengths)[: tf.reduce_sum(tf.cast(lengths > 0, tf.int32))]

    def next_group(done: tf.Tensor, turn: tf.Tensor, lists: Any) -> tuple[Any, ...]:
        which = order[done : done + tf.maximum(forward.group_tokens // lengths[order[done]], 1)]
        group = rows.take(which)
        visible = tf.not_equal(group.ids, masked_id)
        found = forward(group, visible)
        hidden, own = found if isinstance(found, tuple) else (found, None)
        pools = {k: own if k == "own" else pool(k, hidden, group.splits, visible) for k in poolings}
        parts = pools, hidden[: tf.where(keep_tokens, tf.size(visible), 0)]
        lists = tf.nest.map_structure(lambda one, part: one.write(turn, part), lists, parts)
        return done + tf.size(which), turn + 1, lists

    def new_list(kind: Pooling | None = None) -> tf.TensorArray:
        width = own_width if kind == "own" else forward.width
        made = tf.TensorArray(tf.float32, 1, True, infer_shape=False, element_shape=[None, width])
        return made.write(0, tf.zeros([0, width]))

    _, _, lists = tf.while_loop(
        lambda done, *_: done < tf.size(order),
        next_group,
        (0, 1, ({kind: new_list(kind) for kind in sorted(poolings)}, new_list())),
        parallel_iterations=forward.groups_at_once,
    )
    return HiddenStates(order, *tf.nest.map_structure(lambda one: one.concat(), lists))


class _Decoding:
    """A decoder, called as an encoder is."""

    group_tokens, groups_at_once = 2048, 1

    def __init__(self, model: Model, start_id: int | None) -> None:
        self._decoder, self._start_id = Decoder(model), start_id
        self._encoder, self.width = model.encoder and Encoder(model.encoder), self._decoder.width

    def __call__(self, rows: TokenRows, visible: tf.Tensor) -> tf.Tensor:
        decoder, lengths = self._decoder, lengths_of(rows.splits)
        inside = tf.sequence_mask(lengths)
        ids = tf.gather(
            rows.ids, tf.where(inside, rows.splits[:-1, None] + tf.range(lengths[0]), 0)
        )
        memory: tuple[tf.Tensor, ...] = ()
        if self._encoder:
            memory = decoder.memory(self._encoder(rows, visible), rows.splits)
            ids = tf.pad(ids, [[0, 0], [1, 0]], constant_values=self._start_id)

        def keep(hidden: tf.Tensor, _: tf.Tensor, __: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
            ended = tf.size(lengths) - tf.shape(hidden)[0]
            return tf.concat([kept, tf.pad(hidden, [[0, ended], [0, 0], [0, 0]])], 1)

        nothing = tf.zeros([tf.size(lengths), 0, decoder.width])
        hidden = prefill(decoder, ids, lengths, _DECODER_CHUNK, keep, nothing, memory)[1]
        return decoder.final(tf.gather_nd(hidden, tf.where(inside)))
