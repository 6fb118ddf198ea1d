"""Guesses a row's next tokens from where its last few stood before, to check them in one pass.

A guess is kept only if it is the token that the row would have chosen, so it changes no id.
"""

import tensorflow as tf

# A pass over 16 tokens of a row costs about two steps, and one over 32 of a batch little more.
MOST_ROWS, MOST_COLUMNS, _PASS_TOKENS = 8, 16, 32
# How many of a row's last tokens must have stood together before. Each row's bar moves with its
# luck, between these bounds.
FIRST_BAR, _LOWEST_BAR, _LONGEST_MATCH = 3, 2, 8


def guess(ids: tf.Tensor, length: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """For `ids` `[rows, width]`: the guesses `[rows, n]`, and how long a match they rest on."""
    back, places = tf.range(_LONGEST_MATCH), tf.range(tf.shape(ids)[1])
    padded = tf.pad(ids, [[0, 0], [_LONGEST_MATCH, 0]], constant_values=-1)
    # [rows, width, back]: the tokens that lead up to each place.
    leading = tf.gather(padded, places[:, None] + _LONGEST_MATCH - back, axis=1)
    last = length[:, None] - 1
    agrees = tf.equal(leading, tf.gather(leading, last, batch_dims=1)) & (leading >= 0)
    match = tf.where(places < last, tf.reduce_min(tf.where(agrees, _LONGEST_MATCH, back), 2), 0)
    # Of the longest matches, the latest.
    best = tf.reduce_max(match * tf.size(places) + places, 1, keepdims=True)
    end = tf.minimum(best % tf.size(places), last - 1)
    ahead = tf.range(tf.minimum(_PASS_TOKENS // tf.size(length), MOST_COLUMNS) - 1)
    # Where the text to copy runs into the row's end, it repeats.
    guesses = tf.gather(ids, end + 1 + ahead % (last - end), batch_dims=1)
    return guesses, best[:, 0] // tf.size(places)


def is_promising(match: tf.Tensor, bar: tf.Tensor) -> tf.Tensor:
    """All rows pay for the pass, so half of them must stand to gain."""
    return 2 * tf.reduce_sum(tf.cast(match >= bar, tf.int32)) >= tf.size(bar)


def next_bar(bar: tf.Tensor, match: tf.Tensor, accepted: tf.Tensor) -> tf.Tensor:
    """One accepted guess only pays for the pass."""
    moved = bar + tf.gather([2, 0, -1], tf.minimum(accepted, 2))
    return tf.where(match >= bar, tf.clip_by_value(moved, _LOWEST_BAR, _LONGEST_MATCH), bar)
