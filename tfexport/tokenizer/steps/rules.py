"""These splits find where words start by comparing each character with its neighbours.

The commonest patterns are faster this way than in RE2, and KerasHub's rules are no one pattern.
Every mask here is `[bytes]`. A mask of cuts is true at each byte that starts a word.
"""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from tfexport.ops import utf8
from tfexport.ops.ragged import between, positions, previous, scatter, select, take
from tfexport.tokenizer.description import ClassSplit, RuleSplit
from tfexport.tokenizer.steps.byte_context import ByteContext, CharacterClasses
from tfexport.tokenizer.text import Text

_TO_LOWER_CASE = ord("a") - ord("A")
# KerasHub's pattern has this sequence where it means a class of these characters.
_KERAS_SPACE_SEQUENCE = r"\s\x{a0}\x{2009}\x{202f}\x{3000}"
_KERAS_SPACE_SEQUENCE_BYTES = 12


class RuleSplitter:
    """Runs `RuleSplit`: cuts segments into words as GPT-2, KerasHub, Llama 3 or Qwen does."""

    def __init__(self, split: RuleSplit) -> None:
        self._classes = CharacterClasses(split.letters, split.numbers, split.spaces)
        self._rule = _RULES[split.rule]

    def __call__(self, text: Text) -> Text:
        context = ByteContext(text, self._classes)
        cuts = context.starts_segment | self._rule(context)
        return text.split_at(tf.concat([positions(cuts), [context.size]], 0))


class ClassSplitter:
    """Runs `ClassSplit`: removes the characters of one class and isolates those of another."""

    def __init__(self, split: ClassSplit) -> None:
        self._classes = CharacterClasses(split.isolated, split.removed)

    def __call__(self, text: Text) -> Text:
        isolated, removed = self._classes.masks(text)
        cuts = (
            isolated | previous(isolated, False) | tf.not_equal(removed, previous(removed, False))
        )
        text = text.cut_before(cuts & utf8.is_lead(text.content.data))
        return text.without(take(removed, text.bounds[:-1]))


def _class_runs(context: ByteContext, white: tf.Tensor, space: tf.Tensor) -> tf.Tensor:
    """Returns the cuts that GPT-2 and KerasHub share, `[bytes]`.

    A word is a run of one class with an optional leading space, or a contraction.
    """
    after_space = context.before(space)
    # Two masks tell the four classes apart.
    low_bit = context.letter | context.number
    high_bit = context.letter | white
    changes = tf.not_equal(low_bit, previous(low_bit, False))
    changes |= tf.not_equal(high_bit, previous(high_bit, False))
    cuts = changes & (white | ~after_space)
    return _with_contractions(context, cuts, ignore_case=False)


def _with_contractions(context: ByteContext, cuts: tf.Tensor, ignore_case: bool) -> tf.Tensor:
    """Returns `cuts`, `[bytes]`, changed so that each contraction such as `'ll` is one word."""
    # An apostrophe starts a contraction only where it starts a word.
    quotes = positions(context.equal("'") & (cuts | context.starts_segment))
    # The two bytes that follow, with 0 for one that is past the end or just past a cut.
    ahead = quotes[:, None] + [1, 2]
    at = tf.minimum(ahead, context.size - 1)
    is_cut = tf.gather(context.starts_segment, at) | (ahead > at)
    pair = tf.where(is_cut, 0, tf.cast(tf.gather(context.data, at), tf.int32))
    long_endings = [list(b"re"), list(b"ve"), list(b"ll")]
    if ignore_case:
        pair = tf.where((pair >= ord("A")) & (pair <= ord("Z")), pair + _TO_LOWER_CASE, pair)
        # With case ignored, the long s is an s.
        long_endings.append(list("ſ".encode()))
    is_short = tf.reduce_any(tf.equal(pair[:, :1], list(b"stmd")), 1)
    is_long = tf.reduce_any(tf.reduce_all(tf.equal(pair[:, None], long_endings), 2), 1)
    contractions = positions(is_short | is_long)
    ends = tf.gather(quotes + tf.where(is_long, len("'re"), len("'s")), contractions)
    cuts |= scatter(ends, True, context.size + 1)[:-1]
    return cuts & ~scatter(tf.gather(quotes, contractions) + 1, True, context.size)


def _gpt2(context: ByteContext) -> tf.Tensor:
    """Returns the cuts of GPT-2's pattern, `[bytes]`."""
    white = context.white
    # `\s+(?!\S)` leaves the last white space of a run for the word that follows.
    last_of_run = context.to_lead(white & context.after(~white))
    return _class_runs(context, white, context.equal(" ")) | last_of_run


def _keras(context: ByteContext) -> tf.Tensor:
    """Returns the cuts that KerasHub's two substitutions and two splits come to, `[bytes]`.

    `sources/references/keras_splitting.py` writes those steps out.
    """
    white = context.white
    space = context.equal(" ")
    newline = context.equal("\n")
    starts, ends = context.text.rows[:-1], context.text.rows[1:]

    # A run of white space loses its last character, unless that is a newline or the row ends
    # in the sequence that KerasHub wrote where it meant a class.
    ending = between(
        context.text.content.joined, tf.maximum(ends - _KERAS_SPACE_SEQUENCE_BYTES, starts), ends
    )
    ends_in_sequence = tf.strings.regex_full_match(ending, _KERAS_SPACE_SEQUENCE)
    spared = scatter(select(ends, ends_in_sequence) - 1, True, context.size)
    cuts = context.to_lead(white & ~context.after(white) & ~newline & ~spared)
    # So does a run of punctuation that ends in a vertical tab, which RE2's \s lacks.
    cuts |= context.equal("\v") & ~context.after(context.other)

    # Where a row ends in spaces, two or more white characters before them end a run too.
    before_spaces = tf.concat([[-1], positions(space & ~previous(space, False)) - 1], 0)
    last_non_space = tf.gather(before_spaces, tf.searchsorted(before_spaces[1:], ends - 1))
    ends_in_spaces = (last_non_space >= starts) & tf.gather(tf.concat([[False], space], 0), ends)
    ends_run = scatter(select(last_non_space, ends_in_spaces), True, context.size) & white
    ends_run = context.to_lead(ends_run) & context.before(white)
    cuts |= (ends_run & ~newline) | (previous(context.spread(ends_run), False) & space)
    return _class_runs(context, white, space) | cuts


def _llama3(context: ByteContext, max_digits: int) -> tf.Tensor:
    """Returns the cuts of `LLAMA3_PATTERN`, `[bytes]`, with at most `max_digits` in a word."""
    other, letter, number, white = context.other, context.letter, context.number, context.white
    newline = context.equal("\n") | context.equal("\r")
    blank = white & ~newline
    after_other = context.before(other)

    starts_punctuation = other & ~after_other & ~context.before(context.equal(" "))
    cuts = starts_punctuation | (
        letter & ~context.before(letter | blank | context.spread(starts_punctuation))
    )
    # Punctuation keeps the line ends that follow it.
    cuts |= white & ~context.before(white) & ~(newline & after_other)
    cuts |= context.to_lead(blank & context.after(~white))
    cuts |= _after_line_ends(context, newline, blank, after_other)
    digit = number & context.is_lead
    cuts |= digit if max_digits == 1 else _every_nth(max_digits, digit, context.before(number))
    return _with_contractions(context, cuts, ignore_case=True)


def _after_line_ends(
    context: ByteContext, newline: tf.Tensor, blank: tf.Tensor, after_other: tf.Tensor
) -> tf.Tensor:
    """Returns the cuts at blanks, which are white space other than line ends, `[bytes]`.

    Blanks start a word after the last line end of a run, or after those of punctuation.
    """
    after_newline = context.before(newline)
    starts = positions(blank & after_newline)
    blank_ends = positions(blank & ~context.after(blank) & context.before(context.white))
    newline_follows = tf.gather(
        context.after(newline), tf.gather(blank_ends, tf.searchsorted(blank_ends, starts))
    )
    newline_starts = positions(newline & ~after_newline)
    follows_punctuation = tf.gather(
        after_other, tf.gather(newline_starts, tf.searchsorted(newline_starts, starts) - 1)
    )
    return scatter(select(starts, follows_punctuation | ~newline_follows), True, tf.size(blank))


def _every_nth(step: int, members: tf.Tensor, continues: tf.Tensor) -> tf.Tensor:
    """Marks the first of each run of `members`, and every `step`th one after it, `[bytes]`.

    `continues`, `[bytes]`, is true for a member that is in the same run as the one before.
    """
    at = positions(members)
    starts_run = ~tf.gather(continues, at)
    run_start = tf.gather(positions(starts_run), tf.cumsum(tf.cast(starts_run, tf.int32)) - 1)
    within = tf.range(tf.size(at)) - run_start
    return scatter(select(at, tf.equal(within % step, 0)), True, tf.size(members))


# Each rule returns whether a word starts at each byte, `[bytes]`.
_RULES: dict[str, Callable[[ByteContext], tf.Tensor]] = {
    "gpt2": _gpt2,
    "keras": _keras,
    "llama3": partial(_llama3, max_digits=3),
    "qwen": partial(_llama3, max_digits=1),
}
