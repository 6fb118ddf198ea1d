"""UTF-8 checks and repair in the graph."""

import tensorflow as tf

# Spelled as two ranges because RE2's `.` lets surrogates and overlong forms through.
_WELL_FORMED = r"[\x00-\x{D7FF}\x{E000}-\x{10FFFF}]*"


def is_valid(text: tf.Tensor) -> tf.Tensor:
    return tf.strings.regex_full_match(text, _WELL_FORMED)


def repair(data: tf.Tensor) -> tf.Tensor:
    """Replace what is not UTF-8 with U+FFFD, as Python's `errors="replace"` does."""
    return tf.strings.unicode_transcode(data, "UTF-8", "UTF-8", errors="replace")
