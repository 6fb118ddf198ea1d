"""Keeps the KV cache between scheduler rounds, and gives each running row a slot in it.

A row that starts as a cached one does takes a copy of that prefix. So a system prompt is run once
for a batch, and a stream's next chunk, which sends all its ids again, goes on where the last ended.
"""

from typing import NamedTuple

import tensorflow as tf

from tfexport.models.decoding.output_processor import GenerationState
from tfexport.models.decoding.prompt_lookup import INITIAL_MIN_MATCH
from tfexport.models.decoding.scheduler import SequenceIds
from tfexport.models.tuned.cache import Cache
from tfexport.ops.batching.columns import concat_rows, index_in
from tfexport.ops.ragged import assign, positions, scatter

# A row that asks for no more tokens than this may be a stream's first chunk.
_STREAM_CHUNK_TOKENS = 16
# Once such a row has finished, its slot is kept for prefix reuse through this many rounds of other
# rows. So is the slot of a row that continues a cached one.
_ROUNDS_TO_KEEP = 3
_MAX_KEPT_SLOTS = 16


class CacheSlots(NamedTuple):
    """Says what each slot (each row of the cache) holds. The slots of running rows come first."""

    seq_ids: SequenceIds
    # Each slot's tokens, `[slots, width]`.
    token_ids: tf.Tensor
    # How many of a slot's first tokens have their keys and values in the cache, `[slots]`.
    num_cached_tokens: tf.Tensor
    # For how many more rounds a slot is kept for prefix reuse once its row has left, `[slots]`.
    rounds_to_keep: tf.Tensor
    # The shortest match that starts prompt-lookup decoding, `[slots]`.
    min_ngram_match: tf.Tensor


class PersistentCache(NamedTuple):
    """Holds the KV cache from one round to the next."""

    slots: CacheSlots
    # Its `memory` has only the encoder's keys and values, and no mask.
    blocks: Cache


def placeholder_slots() -> CacheSlots:
    """Returns one slot that belongs to no row, for new rows to be gathered from."""
    zero = tf.constant([0])
    no_id = tf.constant([-1], tf.int64)
    return CacheSlots(SequenceIds(no_id, no_id), zero[:, None], zero, zero, zero)


def common_prefix_lengths(ids: tf.Tensor, other_ids: tf.Tensor) -> tf.Tensor:
    """Returns for how many tokens each two rows start alike, `[rows, other_rows]`.

    `ids` is `[rows, tokens]`, and `other_ids` is `[other_rows, other_tokens]`.
    """
    width = tf.minimum(tf.shape(ids)[1], tf.shape(other_ids)[1])
    agrees = tf.equal(ids[:, None, :width], other_ids[None, :, :width])
    return tf.reduce_min(tf.where(agrees, width, tf.range(width)), 2)


def allocate_slots(
    rows: GenerationState,
    seq_ids: SequenceIds,
    cached: CacheSlots,
    shortest_prefix: tf.Tensor,
    prefix_caching: bool,
) -> tuple[tf.Tensor, CacheSlots, tf.Tensor]:
    """Gives each row a slot for this round, and finds what it can take over from the last.

    A sliding window has dropped what is needed to go on from less than a slot's `shortest_prefix`
    `[slots]`.

    Returns three things: the cached slot that each row starts from, or -1, `[rows]`; the rows' new
    slots; and the indices of the other cached slots that may be kept for prefix reuse, `[kept]`.
    """
    old_slot = index_in(seq_ids.row, cached.seq_ids.row)

    def carried_over(cached_values: tf.Tensor, default: tf.Tensor | int) -> tf.Tensor:
        return tf.where(old_slot < 0, default, tf.gather(cached_values, tf.maximum(old_slot, 0)))

    may_be_stream = prefix_caching & (rows.max_length - rows.length <= _STREAM_CHUNK_TOKENS)
    num_cached = carried_over(cached.num_cached_tokens, 0)
    rounds_to_keep = carried_over(
        cached.rounds_to_keep, tf.where(may_be_stream, _ROUNDS_TO_KEEP, 0)
    )
    min_ngram_match = carried_over(cached.min_ngram_match, INITIAL_MIN_MATCH)
    is_kept = (cached.rounds_to_keep > 0) & (index_in(cached.seq_ids.row, seq_ids.row) < 0)

    if prefix_caching:
        prefilling = positions(rows.length - num_cached > 1)
        common = common_prefix_lengths(tf.gather(rows.ids, prefilling), cached.token_ids)
        common = tf.minimum(common, cached.num_cached_tokens)
        # A row's last token is always run, for its logits.
        common = tf.minimum(common, tf.gather(rows.length, prefilling)[:, None] - 1)
        common = tf.where(common >= shortest_prefix, common, 0)

        # A hit is a row for which some slot has more of its tokens than its present slot does.
        hits = positions(tf.reduce_max(common, 1) > tf.gather(num_cached, prefilling))
        common = tf.gather(common, hits)
        hit_rows = tf.gather(prefilling, hits)
        hit_slot = tf.argmax(common, 1, tf.int32)
        hit_length = tf.reduce_max(common, 1)
        old_slot = assign(old_slot, hit_rows, hit_slot)
        num_cached = assign(num_cached, hit_rows, hit_length)

        # A row that uses all of a slot's tokens continues that slot's row, and so replaces it.
        continues = tf.equal(hit_length, tf.gather(cached.num_cached_tokens, hit_slot))
        continuing = positions(continues)
        is_kept &= ~scatter(tf.gather(hit_slot, continuing), True, tf.size(is_kept))
        rounds_to_keep = assign(rounds_to_keep, tf.gather(hit_rows, continuing), _ROUNDS_TO_KEEP)
        inherited = tf.where(
            continues, tf.gather(cached.min_ngram_match, hit_slot), INITIAL_MIN_MATCH
        )
        min_ngram_match = assign(min_ngram_match, hit_rows, inherited)

    slots = CacheSlots(seq_ids, rows.ids, num_cached, rounds_to_keep, min_ngram_match)
    return old_slot, slots, positions(is_kept)[:_MAX_KEPT_SLOTS]


def slots_after_round(running: CacheSlots, kept: CacheSlots) -> CacheSlots:
    """Returns the running slots and then the kept ones, which now have one round less to go."""
    width = tf.maximum(tf.shape(running.token_ids)[1], tf.reduce_max(kept.num_cached_tokens))
    kept = kept._replace(
        token_ids=kept.token_ids[:, :width], rounds_to_keep=kept.rounds_to_keep - 1
    )

    def padded(slots: CacheSlots) -> CacheSlots:
        missing = width - tf.shape(slots.token_ids)[1]
        return slots._replace(token_ids=tf.pad(slots.token_ids, [[0, 0], [0, missing]]))

    return concat_rows(padded(running), padded(kept))


def gather_memory(
    cached: tf.Tensor, fresh: tf.Tensor, slots: tf.Tensor, width: tf.Tensor
) -> tf.Tensor:
    """Takes some slots of the encoder's keys or values, counting on from `cached` through `fresh`.

    Both are `[layers, slots, heads, tokens, head_dim]`, and are cut or padded to `width` tokens.
    """

    def resized(memory: tf.Tensor) -> tf.Tensor:
        memory = memory[:, :, :, :width]
        missing = width - tf.shape(memory)[3]
        return tf.pad(memory, [[0, 0], [0, 0], [0, 0], [0, missing], [0, 0]])

    return tf.gather(tf.concat([resized(cached), resized(fresh)], 1), slots, axis=1)
