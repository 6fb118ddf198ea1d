"""Runs prompts through the decoder in bounded memory, however many and however long they are."""

from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from tfexport.modeling.decoder import Cache, Decoder
from tfexport.modeling.layers import loop

State = TypeVar("State")

_GROUP_ROWS = 64
_GROUP_CACHE_BYTES = 2**30


def cache_budget(decoder: Decoder) -> int:
    """How many tokens the cache of one group may hold."""
    return _GROUP_CACHE_BYTES // decoder.cache_bytes_per_token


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
    order = tf.argsort(lengths, direction="DESCENDING", stable=True)
    order = order[: tf.reduce_sum(tf.cast(lengths > 0, tf.int32))]

    def next_group(waiting: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        peak = tf.gather(peaks, waiting[:_GROUP_ROWS])
        sizes = tf.range(1, tf.size(peak) + 1)
        widest = tf.reduce_max(tf.where(sizes[:, None] >= sizes, peak, 0), 1)
        fits = widest <= budget // sizes
        if spread is not None:
            fits &= tf.gather(lengths, waiting[:_GROUP_ROWS]) >= lengths[waiting[0]] - spread
        size = tf.maximum(tf.reduce_sum(tf.cast(fits, tf.int32)), 1)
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

    def next_chunk(start: tf.Tensor, cache: Cache, state: State) -> tuple[tf.Tensor, Cache, State]:
        rows = tf.reduce_sum(tf.cast(lengths > start, tf.int32))
        end = tf.minimum(start + tf.maximum(chunk_tokens // rows, 1), longest)
        positions = tf.broadcast_to(tf.range(start, end), [rows, end - start])
        hidden, cache = decoder.forward(ids[:rows, start:end], positions, whole[:rows], cache, end)
        return end, cache, visit(tf.reshape(hidden, [rows, -1, decoder.width]), start, end, state)

    cache = decoder.empty_cache(tf.size(lengths), longest, memory)
    _, cache, state = loop(lambda start, *_: start < longest, next_chunk, 0, cache, state)
    return cache, state
