"""UTF-8 checks and repair in the graph."""

import tensorflow as tf

from tfexport.ops.ragged import declared

# Spelled as two ranges because RE2's `.` lets surrogates and overlong forms through.
_WELL_FORMED = r"[\x00-\x{D7FF}\x{E000}-\x{10FFFF}]*"


def is_valid(text: tf.Tensor) -> tf.Tensor:
    return tf.strings.regex_full_match(text, _WELL_FORMED)


def decode(strings: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The code points of all strings, and where each string's start."""
    splits, points = tf.raw_ops.UnicodeDecode(
        input=strings, input_encoding="UTF-8", Tsplits=tf.int32
    )
    return points, splits


def encode(points: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    """Noncharacters such as U+FFFF come out as U+FFFD."""
    strings = tf.raw_ops.UnicodeEncode(
        input_values=points, input_splits=splits, output_encoding="UTF-8"
    )
    return declared(strings)


def is_lead(data: tf.Tensor) -> tf.Tensor:
    """Which bytes start a character."""
    return tf.bitcast(data, tf.int8) >= -0x40


def repair(data: tf.Tensor) -> tf.Tensor:
    """Replace what is not UTF-8 with U+FFFD, as Python's `errors="replace"` does."""
    return tf.strings.unicode_transcode(data, "UTF-8", "UTF-8", errors="replace")
