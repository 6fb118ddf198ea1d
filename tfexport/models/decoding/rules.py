"""Packs the options of the logits processors and of beam search, to travel with their row.

Each column of a row costs every step of every row some ops. So these options share one column,
which is empty for the rows that use none of them.
"""

from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from tfexport.ops.batching.columns import packed
from tfexport.ops.ragged import with_known_rank

# These are the values of `early_stopping` for Transformers' True and "never".
STOPS_EARLY, NEVER_STOPS_EARLY = 1, 2


class Numbers(NamedTuple):
    """Holds the options that are numbers, each a float32 scalar or `[rows]`. The defaults are off.

    Lengths count the prompt, which for a sequence-to-sequence model is its decoder's start token.
    """

    repetition_penalty: tf.Tensor = 1
    presence_penalty: tf.Tensor = 0
    frequency_penalty: tf.Tensor = 0
    no_repeat_ngram_size: tf.Tensor = 0
    encoder_no_repeat_ngram_size: tf.Tensor = 0
    min_length: tf.Tensor = 0
    forced_bos_token_id: tf.Tensor = -1
    forced_eos_token_id: tf.Tensor = -1
    renormalize_logits: tf.Tensor = 0
    num_beams: tf.Tensor = 1
    length_penalty: tf.Tensor = 1
    early_stopping: tf.Tensor = 0
    # The last two only say where the others apply.
    prompt_length: tf.Tensor = 0
    max_length: tf.Tensor = 0


class Lists(NamedTuple):
    """Holds the options that are lists, each packed into a string. That is empty if it is off."""

    # Sequences of ids, each followed by its bias. An entry is two float32: a value, and 1 if that
    # is a bias.
    sequence_bias: tf.Tensor = ""
    # These two are int32.
    begin_suppress_tokens: tf.Tensor = ""
    prompt_ids: tf.Tensor = ""
    # A bit for each id, the lowest bit of each byte first.
    allowed_tokens: tf.Tensor = ""


NUM_COLUMNS = 1 + len(Lists._fields)
_NUM_PLACES = 2


class Rules(NamedTuple):
    """Holds all that one row's logits processors read."""

    numbers: Numbers
    lists: Lists
    end_ids: tuple[int, ...]

    @classmethod
    def unpack(cls, rules: tf.Tensor, end_ids: tuple[int, ...]) -> "Rules":
        """Reads one row of `pack`'s result, `[NUM_COLUMNS]`, for which `has_rules` holds."""
        numbers, *lists = tf.unstack(rules, NUM_COLUMNS)
        values = tf.unstack(decoded(numbers, tf.float32), len(Numbers._fields))
        return cls(Numbers(*values), Lists(*lists), end_ids)


def pack(
    rows: tf.Tensor, numbers: Mapping[str, tf.Tensor], lists: Mapping[str, tf.Tensor]
) -> tf.Tensor:
    """Returns strings `[rows, NUM_COLUMNS]`, from some fields of `Numbers` and of `Lists`."""
    columns = [tf.broadcast_to(tf.cast(x, tf.float32), [rows]) for x in Numbers(**numbers)]
    table = tf.stack(columns, 1)
    strings = tf.stack([tf.broadcast_to(x, [rows]) for x in Lists(**lists)], 1)
    is_on = tf.reduce_any(tf.not_equal(table, list(Numbers()))[:, :-_NUM_PLACES], 1)
    is_on |= tf.reduce_any(tf.not_equal(strings, ""), 1)
    first = tf.where(is_on, packed(table, tf.range(rows + 1)), "")
    return tf.concat([first[:, None], strings], 1)


def has_rules(rules: tf.Tensor) -> tf.Tensor:
    """Tells which rows of `rules` `[rows, NUM_COLUMNS]` have any option on, `[rows]`."""
    return tf.not_equal(rules[:, 0], "")


def numbers_of(rules: tf.Tensor) -> Numbers:
    """Returns each number as `[rows]`, from `rules` `[rows, NUM_COLUMNS]` that all `has_rules`."""
    table = tf.reshape(tf.io.decode_raw(rules[:, 0], tf.float32), [-1, len(Numbers._fields)])
    return Numbers(*tf.unstack(table, axis=1))


def decoded(string: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Returns the vector that is packed into a scalar `string`."""
    return with_known_rank(tf.io.decode_raw(string, dtype))
