"""Checks, decodes, encodes and repairs UTF-8 in the graph."""

import tensorflow as tf

from tfexport.ops.ragged import Ragged, with_known_rank

# Bytes below this one are ASCII characters.
ASCII_END = 0x80
# Bytes from this one up start a character of two or more bytes.
FIRST_MULTIBYTE_LEAD = 0xC0
MAX_CHARACTER_BYTES = 4
_FIRST_POINT_BY_SIZE = (0, ASCII_END, 0x800, 0x10000)
# This is written as two ranges because RE2's `.` lets surrogates and overlong forms through.
_WELL_FORMED = r"[\x00-\x{D7FF}\x{E000}-\x{10FFFF}]*"


def is_valid(text: tf.Tensor) -> tf.Tensor:
    """Tells whether each string is valid UTF-8, in the shape of `text`."""
    return tf.strings.regex_full_match(text, _WELL_FORMED)


def decode(strings: tf.Tensor) -> Ragged:
    """Returns the code points, `[characters]`, and splits, `[n + 1]`, of `strings`, `[n]`."""
    splits, points = tf.raw_ops.UnicodeDecode(
        input=strings, input_encoding="UTF-8", Tsplits=tf.int32
    )
    return points, splits


def encode(points: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    """Returns the strings, `[n]`, of code points, `[characters]`, with `splits`, `[n + 1]`.

    Noncharacters such as U+FFFF come out as U+FFFD.
    """
    strings = tf.raw_ops.UnicodeEncode(
        input_values=points, input_splits=splits, output_encoding="UTF-8"
    )
    return with_known_rank(strings)


def is_lead(data: tf.Tensor) -> tf.Tensor:
    """Tells whether each uint8 byte starts a character, in the shape of `data`."""
    # As int8, the continuation bytes are the lowest values, so one comparison is enough.
    return tf.bitcast(data, tf.int8) >= FIRST_MULTIBYTE_LEAD - 256


def repair(data: tf.Tensor) -> tf.Tensor:
    """Returns strings of the same shape with U+FFFD in place of what is not UTF-8.

    Python's `errors="replace"` does the same.
    """
    return tf.strings.unicode_transcode(data, "UTF-8", "UTF-8", errors="replace")


def size_in_bytes(points: tf.Tensor) -> tf.Tensor:
    """Returns how many bytes UTF-8 takes for each code point of `points`, `[characters]`."""
    return tf.searchsorted(_FIRST_POINT_BY_SIZE, points, side="right")
