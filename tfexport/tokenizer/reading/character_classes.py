"""Reads character classes and mappings from the engines that the references use.

Oniguruma, Rust, RE2, ICU and Python each know their own version of Unicode. Asking them about
every code point at export keeps the graph equal to its reference, whatever the server has.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from tfexport.tokenizer.description import Ranges

Transform = Callable[[str], str]

# Unicode's White_Space, which is what Rust trims. It has not changed since Unicode 6.3.
WHITE_SPACE: Ranges = (
    *((0x09, 0x0D), (0x20, 0x20), (0x85, 0x85), (0xA0, 0xA0), (0x1680, 0x1680)),
    *((0x2000, 0x200A), (0x2028, 0x2029), (0x202F, 0x202F), (0x205F, 0x205F), (0x3000, 0x3000)),
)
# `changed_characters` tries this many characters in one call.
_BLOCK_SIZE = 512
_NUM_CODE_POINTS = 0x110000
# The code points from the first of these up to the second are surrogates, and no characters.
_SURROGATES_START = 0xD800
_SURROGATES_END = 0xE000


def _code_points(characters: Iterable[str]) -> np.ndarray:
    """Returns the code point of each character, `[characters]`."""
    return np.frombuffer("".join(characters).encode("utf-32-le"), "<u4")


def _text_of(code_points: np.ndarray) -> str:
    """Returns the text that `code_points`, `[characters]`, spell."""
    return code_points.astype("<u4").tobytes().decode("utf-32-le")


@cache
def every_character() -> str:
    """Returns a string of all code points but the surrogates, in order."""
    below = np.arange(_SURROGATES_START)
    above = np.arange(_SURROGATES_END, _NUM_CODE_POINTS)
    return _text_of(np.concatenate([below, above]))


def ranges_of(members: Iterable[str]) -> Ranges:
    """Returns the characters of `members` as ranges of code points."""
    points = np.sort(_code_points(members)).astype(int)
    runs = np.split(points, np.flatnonzero(np.diff(points) != 1) + 1)
    return tuple((int(run[0]), int(run[-1])) for run in runs if len(run))


def complement_of(members: Iterable[str]) -> Ranges:
    """Returns the characters that are not among `members`."""
    is_outside = np.ones(_NUM_CODE_POINTS, bool)
    is_outside[_SURROGATES_START:_SURROGATES_END] = False
    is_outside[_code_points(members)] = False
    return ranges_of(_text_of(np.flatnonzero(is_outside)))


def changed_characters(
    transform: Transform, before: str = "", after: str = ""
) -> Iterator[tuple[str, str]]:
    """Yields each character for which `before + character + after` changes, with the result."""
    characters = every_character()
    for start in range(0, len(characters), _BLOCK_SIZE):
        block = characters[start : start + _BLOCK_SIZE]
        # Most blocks hold no change at all. No transform joins anything to a `|`.
        joined = before + f"{after}|{before}".join(block) + after
        transformed = transform(joined)
        if transformed == joined:
            continue
        probes = [before + character + after for character in block]
        results = transformed.split("|")
        if len(results) != len(block) or "|" in block:
            results = list(map(transform, probes))
        for character, probe, result in zip(block, probes, results, strict=True):
            if result != probe:
                yield character, result


@cache
def oniguruma_class(atom: str) -> Ranges:
    r"""Returns the characters that an atom such as `\p{L}` matches in a `tokenizers` pattern."""
    remove = normalizers.Replace(Regex(f"(?:(?!{atom})[\\s\\S]){{1,1000}}"), "")
    return ranges_of(remove.normalize_str(every_character()))


def _class_split_by(splitter: pre_tokenizers.PreTokenizer) -> Ranges:
    """Returns the class of characters whose runs `splitter` sets apart."""
    # Runs alternate, and the first one, from NUL, is outside the class.
    return ranges_of(run for run, _ in splitter.pre_tokenize_str(every_character())[1::2])


@cache
def rust_numbers() -> Ranges:
    """Returns the characters that the `Digits` pre-tokenizer takes for digits."""
    return _class_split_by(pre_tokenizers.Digits(individual_digits=False))


@cache
def rust_punctuation() -> Ranges:
    """Returns the characters that the `Punctuation` pre-tokenizer splits at."""
    return _class_split_by(pre_tokenizers.Punctuation("contiguous"))


@cache
def rust_word() -> Ranges:
    r"""Returns Rust's `\w`: the characters beside which a `single_word` token is not found."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer.add_tokens([AddedToken("\0\0", single_word=True)])

    def erase_unless_all_match(text: str) -> str:
        # The added token has the id 1.
        num_matches = tokenizer.encode_batch_fast([text])[0].ids.count(1)
        return text if num_matches == text.count("\0\0") else ""

    changed = changed_characters(erase_unless_all_match, " ", "\0\0")
    return ranges_of(character for character, _ in changed)


@cache
def re2_class(atoms: str) -> Ranges:
    """Returns the characters that a pattern matches in KerasHub's graph."""
    import tensorflow as tf

    with tf.init_scope():
        rest = tf.strings.regex_replace(every_character(), f"(?:{atoms})+", "")
        return complement_of(rest.numpy().decode())
