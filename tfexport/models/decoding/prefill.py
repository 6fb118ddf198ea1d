"""Runs prompts through the decoder in bounded memory, however many and however long they are."""

from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from tfexport.models.tuned.attention import queries_at_once
from tfexport.models.tuned.cache import Cache
from tfexport.models.tuned.decoder import Decoder
from tfexport.models.tuned.layers import loop
from tfexport.ops.batching.columns import argsort_descending
from tfexport.ops.ragged import select

State = TypeVar("State")

# How many tokens of prompts one pass runs, when they are read for generation.
PREFILL_CHUNK = 512
_MAX_GROUP_ROWS = 64


def rows_that_fit(tokens: tf.Tensor, budget: int) -> tf.Tensor:
    """Returns how many of the first rows, padded to the longest of them, stay within `budget`.

    `tokens` `[rows]` is each row's size. The very first row is taken whatever its size.
    """
    counts = tf.range(1, tf.size(tokens) + 1)
    longest_so_far = tf.reduce_max(tf.where(counts[:, None] >= counts, tokens, 0), 1)
    return tf.reduce_sum(tf.cast((longest_so_far <= budget // counts) | (counts < 2), tf.int32))


def in_groups(
    budget: int,
    lengths: tf.Tensor,
    peaks: tf.Tensor,
    run: Callable[[tf.Tensor, State], State],
    state: State,
    spread: int | None = None,
) -> State:
    """Calls `run(indices, state)` on groups of rows, longest first, and returns the last state.

    Rows whose `lengths` `[rows]` are 0 are left out. `peaks` `[rows]` is how long each row may
    grow, and a group's rows times its highest peak stay within `budget`. A group's lengths differ
    by at most `spread`.
    """
    order = argsort_descending(lengths)[: tf.reduce_sum(tf.cast(lengths > 0, tf.int32))]

    def next_group(remaining: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        candidates = remaining[:_MAX_GROUP_ROWS]
        if spread is not None:
            shortest = lengths[candidates[0]] - spread
            candidates = select(candidates, tf.gather(lengths, candidates) >= shortest)
        size = rows_that_fit(tf.gather(peaks, candidates), budget)
        return remaining[size:], run(remaining[:size], state)

    _, state = loop(lambda remaining, _: tf.size(remaining) > 0, next_group, order, state)
    return state


def prefill(
    decoder: Decoder,
    ids: tf.Tensor,
    lengths: tf.Tensor,
    chunk_tokens: int,
    on_chunk: Callable[[tf.Tensor, tf.Tensor, tf.Tensor, State], State],
    state: State,
    memory: tuple[tf.Tensor, ...] = (),
    skip_last: int = 0,
) -> tuple[Cache, State]:
    """Runs the prompts `ids` `[rows, tokens]` in chunks of columns; rows drop out as they end.

    `lengths` `[rows]` must be sorted, longest first. `on_chunk(hidden, start, end, state)` gets the
    hidden states `[unfinished rows, end - start, width]`, and returns the next state. The last
    `skip_last` tokens of each row count towards its length, and are not run.
    """
    run_lengths = lengths - skip_last
    longest = run_lengths[0]
    max_queries = queries_at_once(chunk_tokens, longest)

    def next_chunk(start: tf.Tensor, cache: Cache, state: State) -> tuple[tf.Tensor, Cache, State]:
        rows = tf.reduce_sum(tf.cast(run_lengths > start, tf.int32))
        end = tf.minimum(start + tf.maximum(max_queries // rows, 1), longest)
        positions = tf.broadcast_to(tf.range(start, end), [rows, end - start])
        chunk = ids[:rows, start:end]
        cache = decoder.layout.slide(cache, start, end)
        hidden, cache = decoder.forward(chunk, positions, lengths[:rows], cache, is_prefill=True)
        hidden = tf.reshape(hidden, [rows, -1, decoder.width])
        return end, cache, on_chunk(hidden, start, end, state)

    cache = decoder.layout.empty(tf.size(run_lengths), longest, memory)
    _, cache, state = loop(lambda start, *_: start < longest, next_chunk, 0, cache, state)
    return cache, state
