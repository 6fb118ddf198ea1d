"""Splits that find where words start by comparing each character with its neighbours.

The commonest patterns are faster this way than in RE2, and KerasHub's rules are no one pattern.
"""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from tfexport.ops import utf8
from tfexport.ops.ragged import between, positions, previous, scatter, select, take
from tfexport.tokenizer.description import ClassSplit, RuleSplit
from tfexport.tokenizer.steps.neighbours import ByteContext, Classes
from tfexport.tokenizer.text import Text


class RuleSplitter:
    def __init__(self, split: RuleSplit) -> None:
        self._classes = Classes(split.letters, split.numbers, split.spaces)
        self._rule = _RULES[split.rule]

    def __call__(self, text: Text) -> Text:
        neighbours = ByteContext(text, self._classes)
        cuts = neighbours.first | self._rule(neighbours)
        return text.split_at(tf.concat([positions(cuts), [neighbours.size]], 0))


class ClassSplitter:
    def __init__(self, split: ClassSplit) -> None:
        self._classes = Classes(split.isolated, split.removed)

    def __call__(self, text: Text) -> Text:
        isolated, removed = self._classes.masks(text)
        cuts = (
            isolated | previous(isolated, False) | tf.not_equal(removed, previous(removed, False))
        )
        text = text.cut_before(cuts & utf8.is_lead(text.content.data))
        return text.without(take(removed, text.bounds[:-1]))


def _runs(text: ByteContext, white: tf.Tensor, space: tf.Tensor) -> tf.Tensor:
    """What GPT-2 and KerasHub share: runs of one class, a leading space, and contractions."""
    after_space = text.before(space)
    # Two masks tell the four classes apart.
    low, high = (text.letter | text.number), (text.letter | white)
    changes = tf.not_equal(low, previous(low, False)) | tf.not_equal(high, previous(high, False))
    cuts = changes & (white | ~after_space)
    return _with_contractions(text, cuts, any_case=False)


def _with_contractions(text: ByteContext, cuts: tf.Tensor, any_case: bool) -> tf.Tensor:
    # An apostrophe starts a contraction only where it starts a word.
    quotes = positions(text.equal("'") & (cuts | text.first))
    # The two bytes that follow, with 0 for one that is past the end or just past a cut.
    ahead = quotes[:, None] + [1, 2]
    at = tf.minimum(ahead, text.size - 1)
    is_cut = tf.gather(text.first, at) | (ahead > at)
    pair = tf.where(is_cut, 0, tf.cast(tf.gather(text.data, at), tf.int32))
    long_endings = [list(b"re"), list(b"ve"), list(b"ll")]
    if any_case:
        pair = tf.where((pair >= ord("A")) & (pair <= ord("Z")), pair + 32, pair)
        # With case ignored, the long s is an s.
        long_endings.append(list("ſ".encode()))
    short = tf.reduce_any(tf.equal(pair[:, :1], list(b"stmd")), 1)
    long = tf.reduce_any(tf.reduce_all(tf.equal(pair[:, None], long_endings), 2), 1)
    found = positions(short | long)
    ends = tf.gather(quotes + tf.where(long, 3, 2), found)
    cuts |= scatter(ends, True, text.size + 1)[:-1]
    return cuts & ~scatter(tf.gather(quotes, found) + 1, True, text.size)


def _gpt2(text: ByteContext) -> tf.Tensor:
    white = text.white
    # `\s+(?!\S)` leaves the last white space of a run for the word that follows.
    return _runs(text, white, text.equal(" ")) | text.to_lead(white & text.after(~white))


def _keras(text: ByteContext) -> tf.Tensor:
    """The net effect of KerasHub's two substitutions and two splits (`references/naive.py`)."""
    white, space, newline = text.white, text.equal(" "), text.equal("\n")
    starts, ends = text.text.rows[:-1], text.text.rows[1:]

    # A run of white space loses its last character, unless that is a newline or the row ends
    # in the sequence that KerasHub wrote where it meant a class.
    ending = between(text.text.content.joined, tf.maximum(ends - 12, starts), ends)
    spared = tf.strings.regex_full_match(ending, r"\s\x{a0}\x{2009}\x{202f}\x{3000}")
    spared = scatter(select(ends, spared) - 1, True, text.size)
    cuts = text.to_lead(white & ~text.after(white) & ~newline & ~spared)
    # So does a run of punctuation that ends in a vertical tab, which RE2's \s lacks.
    cuts |= text.equal("\v") & ~text.after(text.other)

    # Where a row ends in spaces, two or more white characters before them end a run too.
    before_spaces = tf.concat([[-1], positions(space & ~previous(space, False)) - 1], 0)
    last_solid = tf.gather(before_spaces, tf.searchsorted(before_spaces[1:], ends - 1))
    trails = (last_solid >= starts) & tf.gather(tf.concat([[False], space], 0), ends)
    closes = scatter(select(last_solid, trails), True, text.size) & white
    closes = text.to_lead(closes) & text.before(white)
    cuts |= (closes & ~newline) | (previous(text.whole(closes), False) & space)
    return _runs(text, white, space) | cuts


def _llama3(text: ByteContext, digits: int) -> tf.Tensor:
    """`LLAMA3_PATTERN`, with at most this many digits in a word."""
    other, letter, number, white = text.other, text.letter, text.number, text.white
    newline = text.equal("\n") | text.equal("\r")
    blank, after_other = white & ~newline, text.before(other)

    opens_other = other & ~after_other & ~text.before(text.equal(" "))
    cuts = opens_other | (letter & ~text.before(letter | blank | text.whole(opens_other)))
    # Punctuation keeps the line ends that follow it.
    cuts |= white & ~text.before(white) & ~(newline & after_other)
    cuts |= text.to_lead(blank & text.after(~white))
    cuts |= _after_line_ends(text, newline, blank, after_other)
    digit = number & text.is_lead
    cuts |= digit if digits == 1 else _every(digits, digit, text.before(number))
    return _with_contractions(text, cuts, any_case=True)


def _after_line_ends(
    text: ByteContext, newline: tf.Tensor, blank: tf.Tensor, after_other: tf.Tensor
) -> tf.Tensor:
    """Blanks start a word after the last line end of a run, or after those of punctuation."""
    after_newline = text.before(newline)
    starts = positions(blank & after_newline)
    lasts = positions(blank & ~text.after(blank) & text.before(text.white))
    goes_on = tf.gather(text.after(newline), tf.gather(lasts, tf.searchsorted(lasts, starts)))
    lines = positions(newline & ~after_newline)
    were_kept = tf.gather(after_other, tf.gather(lines, tf.searchsorted(lines, starts) - 1))
    return scatter(select(starts, were_kept | ~goes_on), True, tf.size(blank))


def _every(step: int, members: tf.Tensor, continues: tf.Tensor) -> tf.Tensor:
    """The first of each run, and every `step`th one after it."""
    at = positions(members)
    opens = ~tf.gather(continues, at)
    run_start = tf.gather(positions(opens), tf.cumsum(tf.cast(opens, tf.int32)) - 1)
    within = tf.range(tf.size(at)) - run_start
    return scatter(select(at, tf.equal(within % step, 0)), True, tf.size(members))


_RULES: dict[str, Callable[[ByteContext], tf.Tensor]] = {
    "gpt2": _gpt2,
    "keras": _keras,
    "llama3": partial(_llama3, digits=3),
    "qwen": partial(_llama3, digits=1),
}
