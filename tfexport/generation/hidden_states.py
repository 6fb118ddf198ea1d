"""Hidden states of any number of rows in bounded memory, from an encoder or a decoder."""

from collections.abc import Collection
from typing import Any, NamedTuple

import tensorflow as tf

from tfexport.generation.prefill import prefill
from tfexport.modeling.decoder import Decoder
from tfexport.modeling.encoder import Encoder
from tfexport.modeling.heads import pool
from tfexport.modeling.weights import Model, Pooling
from tfexport.tokenizer.flat import lengths_of
from tfexport.tokenizer.templating import TokenRows

_DECODER_CHUNK = 512


class HiddenStates(NamedTuple):
    """The rows that have tokens, longest first."""

    order: tf.Tensor
    # [rows, width] for each pooling.
    pools: dict[Pooling, tf.Tensor]
    # [tokens, width], if asked for.
    tokens: tf.Tensor


def hidden_states(
    model: Model,
    rows: TokenRows,
    keep_tokens: tf.Tensor | bool,
    poolings: Collection[Pooling] = (),
    masked_id: int = -1,
    decoder_start_id: int | None = None,
) -> HiddenStates:
    """Runs the rows in groups of like length. No token attends to `masked_id`.

    A sequence-to-sequence model gives its encoder's states, or with `decoder_start_id` its
    decoder's, over each row shifted right.
    """
    is_encoder = model.encoder and decoder_start_id is None
    forward = Encoder(model.body) if is_encoder else _Decoding(model, decoder_start_id)
    lengths = lengths_of(rows.splits)
    order = tf.argsort(lengths, direction="DESCENDING", stable=True)
    order = order[: tf.reduce_sum(tf.cast(lengths > 0, tf.int32))]

    def next_group(done: tf.Tensor, turn: tf.Tensor, lists: Any) -> tuple[Any, ...]:
        which = order[done : done + tf.maximum(forward.group_tokens // lengths[order[done]], 1)]
        group = rows.take(which)
        visible = tf.not_equal(group.ids, masked_id)
        hidden = forward(group, visible)
        pools = {kind: pool(kind, hidden, group.splits, visible) for kind in poolings}
        parts = pools, hidden[: tf.where(keep_tokens, tf.size(visible), 0)]
        lists = tf.nest.map_structure(lambda one, part: one.write(turn, part), lists, parts)
        return done + tf.size(which), turn + 1, lists

    def new_list() -> tf.TensorArray:
        width = model.body.width
        made = tf.TensorArray(tf.float32, 1, True, infer_shape=False, element_shape=[None, width])
        return made.write(0, tf.zeros([0, width]))

    _, _, lists = tf.while_loop(
        lambda done, *_: done < tf.size(order),
        next_group,
        (0, 1, ({kind: new_list() for kind in sorted(poolings)}, new_list())),
        parallel_iterations=forward.groups_at_once,
    )
    return HiddenStates(order, *tf.nest.map_structure(lambda one: one.concat(), lists))


class _Decoding:
    """A decoder, called as an encoder is."""

    group_tokens, groups_at_once = 2048, 1

    def __init__(self, model: Model, start_id: int | None) -> None:
        self._decoder, self._start_id = Decoder(model), start_id
        self._encoder = model.encoder and Encoder(model.encoder)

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
