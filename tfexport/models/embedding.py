"""Hidden states of any number of rows in bounded memory, from an encoder or a decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from tfexport.models.batching import prefill
from tfexport.models.decoder import Decoder
from tfexport.models.encoder import Encoder
from tfexport.models.encoder_weights import (
    Classifier,
    Dense,
    EncoderConfig,
    EncoderWeights,
    Pooling,
    SentenceHead,
)
from tfexport.models.framing import Framing, Rows
from tfexport.models.layers import ACTIVATIONS, HIDDEN, linear
from tfexport.models.weights import DecoderConfig, DecoderWeights, variables_of
from tfexport.tokenizer.flat import lengths_of, row_of, spans, splits_of

Model = tuple[EncoderConfig, EncoderWeights] | tuple[DecoderConfig, DecoderWeights]

_DECODER_CHUNK = 512


@dataclass(frozen=True)
class Embedder:
    """All that turns token ids into embeddings and labels."""

    model: Model
    framing: Framing
    sentence: SentenceHead | None = None
    classifier: Classifier | None = None

    @property
    def table(self) -> tf.Variable:
        return self.model[1].tokens

    @property
    def variables(self) -> list[tf.Variable]:
        return variables_of([self.model[1], self.sentence, self.classifier])


class States(NamedTuple):
    """The rows that have tokens, longest first."""

    order: tf.Tensor
    pools: dict[Pooling, tf.Tensor]
    # Their hidden states end to end, if asked for.
    tokens: tf.Tensor


def hidden_states(embedder: Embedder, rows: Rows, keep_tokens: tf.Tensor) -> States:
    """Runs the rows in groups of like length."""
    model: Any = embedder.model
    forward = Encoder(*model) if isinstance(model[0], EncoderConfig) else _Decoding(Decoder(*model))
    poolings: set[Pooling] = {"mean", "cls"}
    poolings.update(embedder.sentence.poolings if embedder.sentence else ())
    lengths, masked = lengths_of(rows.splits), embedder.framing.masked_id
    order = tf.argsort(lengths, direction="DESCENDING", stable=True)
    order = order[: tf.reduce_sum(tf.cast(lengths > 0, tf.int32))]

    def next_group(done: tf.Tensor, turn: tf.Tensor, lists: Any) -> tuple[Any, ...]:
        which = order[done : done + tf.maximum(forward.group_tokens // lengths[order[done]], 1)]
        starts, sizes = tf.gather(rows.splits, which), tf.gather(lengths, which)
        at = spans(starts, starts + sizes)
        group = Rows(tf.gather(rows.ids, at), tf.gather(rows.segments, at), splits_of(sizes))
        visible = tf.not_equal(group.ids, -1 if masked is None else masked)
        hidden = forward(group, visible)
        pools = {kind: _pool(kind, hidden, group.splits, visible) for kind in poolings}
        parts = pools, hidden[: tf.where(keep_tokens, tf.size(at), 0)]
        lists = tf.nest.map_structure(lambda one, part: one.write(turn, part), lists, parts)
        return done + tf.size(which), turn + 1, lists

    def new_list() -> tf.TensorArray:
        width = embedder.table.shape[1]
        made = tf.TensorArray(tf.float32, 1, True, infer_shape=False, element_shape=[None, width])
        return made.write(0, tf.zeros([0, width]))

    _, _, lists = tf.while_loop(
        lambda done, *_: done < tf.size(order),
        next_group,
        (0, 1, ({kind: new_list() for kind in sorted(poolings)}, new_list())),
        parallel_iterations=forward.groups_at_once,
    )
    return States(order, *tf.nest.map_structure(lambda one: one.concat(), lists))


class _Decoding:
    """A decoder, called as an encoder is."""

    group_tokens, groups_at_once = 2048, 1

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def __call__(self, rows: Rows, _: tf.Tensor) -> tf.Tensor:
        lengths = lengths_of(rows.splits)
        inside = tf.sequence_mask(lengths)
        at = tf.where(inside, rows.splits[:-1, None] + tf.range(lengths[0]), 0)

        def keep(hidden: tf.Tensor, _: tf.Tensor, __: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
            ended = tf.size(lengths) - tf.shape(hidden)[0]
            return tf.concat([kept, tf.pad(hidden, [[0, ended], [0, 0], [0, 0]])], 1)

        nothing = tf.zeros([tf.size(lengths), 0, self._decoder.width])
        ids = tf.gather(rows.ids, at)
        hidden = prefill(self._decoder, ids, lengths, _DECODER_CHUNK, keep, nothing)[1]
        return self._decoder.final(tf.gather_nd(hidden, tf.where(inside)))


def _pool(kind: Pooling, hidden: tf.Tensor, splits: tf.Tensor, visible: tf.Tensor) -> tf.Tensor:
    if kind in ("cls", "lasttoken"):
        return tf.gather(hidden, splits[:-1] if kind == "cls" else splits[1:] - 1)
    row = row_of(splits)
    if kind == "max":
        return tf.math.segment_max(tf.where(visible[:, None], hidden, HIDDEN), row)
    weight = tf.cast(visible, tf.int32)
    if kind == "weightedmean":
        weight *= tf.range(tf.size(row)) - tf.gather(splits, row) + 1
    weight = tf.cast(weight, tf.float32)[:, None]
    total = tf.math.segment_sum(weight, row)
    total = tf.sqrt(total) if kind == "mean_sqrt_len_tokens" else total
    return tf.math.segment_sum(hidden * weight, row) / total


def through(layers: Sequence[Dense], x: tf.Tensor) -> tf.Tensor:
    for layer in layers:
        x = ACTIVATIONS[layer.activation](linear(x, layer.linear))
    return x


def sentence_embedding(head: SentenceHead, pools: dict[Pooling, tf.Tensor]) -> tf.Tensor:
    x = through(head.layers, tf.concat([pools[kind] for kind in head.poolings], 1))
    return tf.math.l2_normalize(x, 1, epsilon=1e-24) if head.normalize else x
