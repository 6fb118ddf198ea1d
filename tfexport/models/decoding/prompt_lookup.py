"""Prompt-lookup decoding: drafts a row's next tokens from where its last n-gram stood before.

One pass checks all the drafts. A draft token is accepted only if it is the token that the row would
have chosen, so it changes no id.
"""

import tensorflow as tf

# A pass over 16 tokens of one row costs about two decode steps, and one over 32 tokens of a batch
# little more. These bound the rows, the tokens of each row and all tokens in a pass on drafts.
MAX_ROWS = 8
MAX_ROW_TOKENS = 16
_MAX_PASS_TOKENS = 32

# A row is drafted for when at least its last `min_ngram_match` tokens have stood together before.
# That number starts here, and moves between the two bounds as the row's drafts fail or succeed.
INITIAL_MIN_MATCH = 3
_SHORTEST_NGRAM = 2
_LONGEST_NGRAM = 8
# How it moves when no draft token, one, or more were accepted. One only pays for the pass.
_CHANGE_BY_ACCEPTED = (2, 0, -1)


def propose(ids: tf.Tensor, length: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns draft tokens `[rows, drafts]`, and the length of the match behind them, `[rows]`.

    `ids` is `[rows, width]`, of which each row has its first `length` `[rows]`.
    """
    back = tf.range(_LONGEST_NGRAM)
    columns = tf.range(tf.shape(ids)[1])
    width = tf.size(columns)
    last = length[:, None] - 1

    # The n-gram that ends at each column, read backwards, `[rows, width, _LONGEST_NGRAM]`.
    padded = tf.pad(ids, [[0, 0], [_LONGEST_NGRAM, 0]], constant_values=-1)
    ngrams = tf.gather(padded, columns[:, None] + _LONGEST_NGRAM - back, axis=1)
    agrees = tf.equal(ngrams, tf.gather(ngrams, last, batch_dims=1)) & (ngrams >= 0)
    match_length = tf.reduce_min(tf.where(agrees, _LONGEST_NGRAM, back), 2)
    match_length = tf.where(columns < last, match_length, 0)

    # One number holds both the length and the column, so the latest of the longest matches wins.
    best = tf.reduce_max(match_length * width + columns, 1, keepdims=True)
    match_end = tf.minimum(best % width, last - 1)
    ahead = tf.range(tf.minimum(_MAX_PASS_TOKENS // tf.size(length), MAX_ROW_TOKENS) - 1)
    # Where the text to copy runs into the row's end, it repeats.
    drafts = tf.gather(ids, match_end + 1 + ahead % (last - match_end), batch_dims=1)
    return drafts, best[:, 0] // width


def is_promising(match_length: tf.Tensor, min_ngram_match: tf.Tensor) -> tf.Tensor:
    """Tells whether drafts are worth a pass. Both arguments are `[rows]`.

    All rows pay for the pass, so half of them must stand to gain.
    """
    num_matched = tf.reduce_sum(tf.cast(match_length >= min_ngram_match, tf.int32))
    return 2 * num_matched >= tf.size(min_ngram_match)


def next_min_match(
    min_ngram_match: tf.Tensor, match_length: tf.Tensor, num_accepted: tf.Tensor
) -> tf.Tensor:
    """Returns `min_ngram_match` after a pass: higher where drafts failed. All are `[rows]`."""
    outcome = tf.minimum(num_accepted, len(_CHANGE_BY_ACCEPTED) - 1)
    moved = min_ngram_match + tf.gather(_CHANGE_BY_ACCEPTED, outcome)
    moved = tf.clip_by_value(moved, _SHORTEST_NGRAM, _LONGEST_NGRAM)
    return tf.where(match_length >= min_ngram_match, moved, min_ngram_match)
