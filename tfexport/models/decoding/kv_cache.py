"""The KV cache between turns, and how running rows find their places in it.

A row that starts as a held one does takes a copy of that prefix. So a system prompt is run once for
a batch, and a stream's next stretch, which sends all its ids again, goes on where the last ended.
"""

from typing import NamedTuple

import tensorflow as tf

from tfexport.models.decoding.prompt_lookup import FIRST_BAR
from tfexport.models.decoding.rows import GenerationState
from tfexport.models.decoding.scheduler import Tickets
from tfexport.ops.batching.columns import index_in
from tfexport.ops.ragged import assign, positions, scatter

# A row that asks for no more tokens than this may be a stream's first stretch. Once it has
# ended, its place outlasts a few turns of other rows, and so does that of a row that continues one.
_STRETCH_TOKENS, _LINGERING_TURNS, _MOST_LINGERING = 16, 3, 16


class Places(NamedTuple):
    """One entry for each row of the cache. Those that run come first."""

    tickets: Tickets
    # [rows, width], of which the first `filled` are in the cache.
    ids: tf.Tensor
    filled: tf.Tensor
    turns_left: tf.Tensor
    # That of `speculation`.
    bar: tf.Tensor


class HeldCache(NamedTuple):
    places: Places
    # The keys and values of the decoder's own tokens, and then of the encoder's states.
    tensors: tuple[tf.Tensor, ...]


def no_places() -> Places:
    """One row that is no one's, for new rows to be gathered from."""
    zero, no_one = tf.constant([0]), tf.constant([-1], tf.int64)
    return Places(Tickets(no_one, no_one), zero[:, None], zero, zero, zero)


def common_lengths(ids: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    """`[len(ids), len(others)]`: for how many tokens each two rows start alike."""
    width = tf.minimum(tf.shape(ids)[1], tf.shape(others)[1])
    agrees = tf.equal(ids[:, None, :width], others[None, :, :width])
    return tf.reduce_min(tf.where(agrees, width, tf.range(width)), 2)


def find_places(
    rows: GenerationState, tickets: Tickets, held: Places, shares: bool
) -> tuple[tf.Tensor, Places, tf.Tensor]:
    """Each row's slot in the held cache or -1, its place, and the other slots that may linger."""
    slot = index_in(tickets.row, held.tickets.row)
    turns = tf.where(shares & (rows.limit - rows.length <= _STRETCH_TOKENS), _LINGERING_TURNS, 0)
    filled, turns, bar = (
        tf.where(slot < 0, new, tf.gather(old, tf.maximum(slot, 0)))
        for new, old in ((0, held.filled), (turns, held.turns_left), (FIRST_BAR, held.bar))
    )
    lingers = (held.turns_left > 0) & (index_in(held.tickets.row, tickets.row) < 0)
    if shares:
        unfed = positions(rows.length - filled > 1)
        ids, length = tf.gather(rows.ids, unfed), tf.gather(rows.length, unfed)
        # A row's last token is always run, for its logits.
        common = tf.minimum(common_lengths(ids, held.ids), held.filled)
        common = tf.minimum(common, length[:, None] - 1)
        gains = positions(tf.reduce_max(common, 1) > tf.gather(filled, unfed))
        common, unfed = tf.gather(common, gains), tf.gather(unfed, gains)
        donor, taken = tf.argmax(common, 1, tf.int32), tf.reduce_max(common, 1)
        slot, filled = assign(slot, unfed, donor), assign(filled, unfed, taken)
        is_whole = tf.equal(taken, tf.gather(held.filled, donor))
        lingers &= ~scatter(tf.gather(donor, positions(is_whole)), True, tf.size(lingers))
        turns = assign(turns, tf.gather(unfed, positions(is_whole)), _LINGERING_TURNS)
        bar = assign(bar, unfed, tf.where(is_whole, tf.gather(held.bar, donor), FIRST_BAR))
    return slot, Places(tickets, rows.ids, filled, turns, bar), positions(lingers)[:_MOST_LINGERING]


def joined(running: Places, lingering: Places) -> Places:
    width = tf.maximum(tf.shape(running.ids)[1], tf.reduce_max(lingering.filled))
    lingering = lingering._replace(
        ids=lingering.ids[:, :width], turns_left=lingering.turns_left - 1
    )
    both = (
        x._replace(ids=tf.pad(x.ids, [[0, 0], [0, width - tf.shape(x.ids)[1]]]))
        for x in (running, lingering)
    )
    return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *both)


def gathered(cache: tf.Tensor, slots: tf.Tensor, room: tf.Tensor) -> tf.Tensor:
    """The rows `slots` with `room` columns, in one copy. What lies past a row's end is masked."""
    layers, rows, heads, capacity, size = tf.unstack(tf.shape(cache))
    lanes = (tf.range(layers)[:, None, None] * rows + slots[:, None]) * heads + tf.range(heads)
    at = lanes[..., None] * capacity + tf.minimum(tf.range(room), capacity - 1)
    return tf.gather(tf.reshape(cache, [-1, size]), at)
