"""Reads JSON objects of a known, shallow form in the graph, where no op parses JSON."""

from typing import NamedTuple

import tensorflow as tf

# No JSON text holds this control character, so it can mark where to cut one.
_CUT = "\x01"
_SPACE = r"[ \t\n\r]*"
_HEX = "[0-9a-fA-F]"
# A surrogate is valid only as half of a pair.
_ESCAPE = (
    rf'\\["\\/bfnrt]|\\u(?:[0-9a-cefA-CEF]{_HEX}|[dD][0-7]){_HEX}{{2}}'
    rf"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
)
_LONGEST_ESCAPE = 12
STRING = rf'"(?:[^"\\\x00-\x1f]|{_ESCAPE})*"'
NUMBER = r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?"
_COMMA = f"{_SPACE},{_SPACE}"
_KEY = f"{STRING}{_SPACE}:{_SPACE}"


def list_of(item: str) -> str:
    """Returns the pattern of a list of what the pattern `item` matches."""
    return rf"\[{_SPACE}(?:(?:{item})(?:{_COMMA}(?:{item}))*{_SPACE})?\]"


def object_of(member: str) -> str:
    """Returns the pattern of an object whose keys with their values match `member`."""
    return rf"\{{{_SPACE}(?:(?:{member})(?:{_COMMA}(?:{member}))*{_SPACE})?\}}"


# Python writes the last two, and they get a clearer error as a value that is out of range.
_CONSTANT = f"{NUMBER}|true|false|null|-?Infinity|NaN"
_NESTED = list_of(f"{_CONSTANT}|{list_of(f'{_CONSTANT}|{list_of(NUMBER)}')}")
_VALUE = f"{_CONSTANT}|{STRING}|{list_of(STRING)}|{_NESTED}|{object_of(f'{_KEY}(?:{_CONSTANT})')}"
_MEMBER = f"{_KEY}(?:{_VALUE})"


class Items(NamedTuple):
    """Holds strings that were cut from several rows, with the row of each. Both are `[items]`."""

    values: tf.Tensor
    row: tf.Tensor

    def counts(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns how many items each of a number of `rows` has, `[rows]`."""
        return tf.math.unsorted_segment_sum(tf.ones_like(self.row), self.row, rows)


def split(texts: tf.Tensor, separators: str = _CUT) -> Items:
    """Cuts `texts` `[rows]` at each of the `separators`, and drops the empty parts."""
    indices, values, _ = tf.raw_ops.StringSplit(input=texts, delimiter=separators)
    return Items(values, tf.cast(indices[:, 0], tf.int32))


def is_object(texts: tf.Tensor) -> tf.Tensor:
    """Tells which `texts` `[rows]` are empty or an object that `members` can read, `[rows]`."""
    return tf.strings.regex_full_match(texts, f"{_SPACE}(?:{object_of(_MEMBER)}{_SPACE})?")


def members(objects: tf.Tensor) -> tuple[tf.Tensor, Items]:
    """Returns the keys `[members]` of `objects` `[rows]`, and their values as JSON."""
    inside = tf.strings.regex_replace(objects, rf"^{_SPACE}\{{?{_SPACE}|{_SPACE}\}}{_SPACE}$", "")
    # With no group to capture, RE2 runs a long value through its fast automaton.
    texts, row = split(tf.strings.regex_replace(inside, f"(?:{_COMMA})?{_MEMBER}", rf"\0{_CUT}"))
    values = tf.strings.regex_replace(texts, f"^(?:{_COMMA})?{_KEY}", "")
    key_size = tf.strings.length(texts) - tf.strings.length(values)
    keys = tf.strings.substr(texts, tf.zeros_like(key_size), key_size)
    return tf.strings.regex_replace(keys, r'^[^"]*"|"[^"]*$', ""), Items(values, row)


def strings_in(texts: tf.Tensor) -> Items:
    """Returns the decoded strings of `texts` `[rows]`, each a string or a list of strings."""
    quoted, row = split(tf.strings.regex_replace(texts, f'[^"]*({STRING})[^"]*|.+', rf"\1{_CUT}"))
    inside = tf.strings.regex_replace(quoted, '^"|"$', "")
    parts, string = split(tf.strings.regex_replace(inside, _ESCAPE, rf"{_CUT}\0{_CUT}"))
    is_escape = tf.equal(tf.strings.substr(parts, 0, 1), "\\")
    parts = tf.where(is_escape, _unescaped(tf.where(is_escape, parts, "")), parts)
    return Items(tf.strings.unsorted_segment_join(parts, string, tf.size(quoted)), row)


def _unescaped(escapes: tf.Tensor) -> tf.Tensor:
    """Returns the character that each of `escapes` `[n]` stands for, in UTF-8, `[n]`."""
    padded = tf.strings.substr(escapes + "0" * _LONGEST_ESCAPE, 0, _LONGEST_ESCAPE)
    data = tf.cast(tf.reshape(tf.io.decode_raw(padded, tf.uint8), [-1, _LONGEST_ESCAPE]), tf.int32)
    # In ASCII, the low four bits of a hex digit are its value, less 9 for a letter.
    digits = data % 16 + tf.where(data > ord("9"), 9, 0)
    high, low = (tf.reduce_sum(digits[:, i : i + 4] * [4096, 256, 16, 1], 1) for i in (2, 8))
    is_pair = tf.equal(data[:, 6], ord("\\"))
    code_point = tf.where(is_pair, 0x10000 + (high - 0xD800) * 0x400 + low - 0xDC00, high)
    named = dict(zip(b"bfnrt", b"\b\f\n\r\t", strict=True))
    by_letter = tf.gather([named.get(byte, byte) for byte in range(128)], data[:, 1])
    return tf.raw_ops.UnicodeEncode(
        input_values=tf.where(tf.equal(data[:, 1], ord("u")), code_point, by_letter),
        input_splits=tf.range(tf.size(escapes, tf.int64) + 1),
        output_encoding="UTF-8",
    )
