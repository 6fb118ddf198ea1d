"""Runs prompts through the decoder in bounded memory, however many and however long they are."""

from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from tfexport.models.tuned.attention import queries_at_once
from tfexport.models.tuned.decoder import Cache, Decoder
from tfexport.models.tuned.layers import loop
from tfexport.ops.batching.columns import descending
from tfexport.ops.ragged import select

State = TypeVar("State")

_GROUP_ROWS = 64


def rows_that_fit(tokens: tf.Tensor, budget: int) -> tf.Tensor:
    """How many of the first rows, padded to the longest of them, stay within `budget`.

    The very first is taken whatever its size.
    """
    counts = tf.range(1, tf.size(tokens) + 1)
    widest = tf.reduce_max(tf.where(counts[:, None] >= counts, tokens, 0), 1)
    return tf.reduce_sum(tf.cast((widest <= budget // counts) | (counts < 2), tf.int32))


def in_groups(
    budget: int,
    lengths: tf.Tensor,
    peaks: tf.Tensor,
    run: Callable[[tf.Tensor, State], State],
    state: State,
    spread: int | None = None,
) -> State:
    """Call `run` on groups of row indices, longest first, leaving out rows of length 0.

    `peaks` is how long each row may grow, and a group's rows times its highest peak stay within
    `budget`. Its lengths differ by at most `spread`.
    """
    order = descending(lengths)[: tf.reduce_sum(tf.cast(lengths > 0, tf.int32))]

    def next_group(waiting: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        near = waiting[:_GROUP_ROWS]
        if spread is not None:
            near = select(near, tf.gather(lengths, near) >= lengths[near[0]] - spread)
        size = rows_that_fit(tf.gather(peaks, near), budget)
        return waiting[size:], run(waiting[:size], state)

    return loop(lambda waiting, _: tf.size(waiting) > 0, next_group, order, state)[1]


def prefill(
    decoder: Decoder,
    ids: tf.Tensor,
    lengths: tf.Tensor,
    chunk_tokens: int,
    visit: Callable[[tf.Tensor, tf.Tensor, tf.Tensor, State], State],
    state: State,
    memory: tuple[tf.Tensor, ...] = (),
    unfed: int = 0,
) -> tuple[Cache, State]:
    """Feed prompts, sorted longest first, a few columns at a time; rows drop out as they end.

    `visit(hidden, start, end, state)` gets the hidden states `[rows, end - start, width]`. The last
    `unfed` tokens of each row count towards its length, and are not run.
    """
    whole, lengths = lengths, lengths - unfed
    longest = lengths[0]
    most = queries_at_once(chunk_tokens, longest)

    def next_chunk(start: tf.Tensor, cache: Cache, state: State) -> tuple[tf.Tensor, Cache, State]:
        rows = tf.reduce_sum(tf.cast(lengths > start, tf.int32))
        end = tf.minimum(start + tf.maximum(most // rows, 1), longest)
        positions = tf.broadcast_to(tf.range(start, end), [rows, end - start])
        hidden, cache = decoder.forward(ids[:rows, start:end], positions, whole[:rows], cache, end)
        return end, cache, visit(tf.reshape(hidden, [rows, -1, decoder.width]), start, end, state)

    cache = decoder.empty_cache(tf.size(lengths), longest, memory)
    _, cache, state = loop(lambda start, *_: start < longest, next_chunk, 0, cache, state)
    return cache, state
