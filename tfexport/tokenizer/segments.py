"""The first stage: cut rows at added tokens and literal strings, and add prefix spaces."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import tensorflow as tf

from tfexport.tokenizer.description import Description

# No valid UTF-8 holds this byte, so no text can collide with it.
MARKER = b"\xff"


@dataclass(frozen=True)
class Segments:
    """Consecutive parts of the rows. Some are empty."""

    text: tf.Tensor
    row: tf.Tensor
    is_added: tf.Tensor
    # Whether the segment's first byte is a space that the caller did not send.
    is_prefixed: tf.Tensor


def segment(rows: tf.Tensor, description: Description, parse_special: bool) -> Segments:
    nowhere = tf.zeros(tf.shape(rows), tf.bool)
    segments = Segments(rows, tf.range(tf.size(rows)), nowhere, nowhere)
    if description.prefix_space == "row":
        segments = _prefix(segments, ~nowhere)
    for tokens in description.added_passes:
        if texts := [token.text for token in tokens if parse_special or not token.special]:
            segments = _isolate(segments, texts, are_added=True)
    for literal in description.isolated:
        segments = _isolate(segments, [literal], are_added=False)
    if description.prefix_space == "segment":
        first = tf.strings.substr(segments.text, 0, 1)
        bare = tf.not_equal(first, " ") & tf.not_equal(first, "")
        segments = _prefix(segments, bare & ~segments.is_added)
    return segments


def _prefix(segments: Segments, which: tf.Tensor) -> Segments:
    text = tf.strings.join([tf.where(which, " ", ""), segments.text])
    return replace(segments, text=text, is_prefixed=which)


def _isolate(segments: Segments, literals: Iterable[str], are_added: bool) -> Segments:
    # RE2 takes the first alternative that matches, so the longest goes first.
    pattern = "|".join(
        "".join(rf"\x{{{ord(character):x}}}" for character in literal)
        for literal in sorted(literals, key=len, reverse=True)
    )
    marked = tf.strings.regex_replace(segments.text, pattern, MARKER + rb"\0" + MARKER)
    marked = tf.where(segments.is_added, segments.text, marked)
    where, text, _ = tf.raw_ops.StringSplitV2(input=marked, sep=MARKER)
    parent, index = tf.unstack(tf.cast(where, tf.int32), num=2, axis=1)
    is_added = tf.gather(segments.is_added, parent)
    if are_added:
        is_added |= tf.equal(index % 2, 1)
    is_prefixed = tf.gather(segments.is_prefixed, parent) & tf.equal(index, 0)
    return Segments(text, tf.gather(segments.row, parent), is_added, is_prefixed)
