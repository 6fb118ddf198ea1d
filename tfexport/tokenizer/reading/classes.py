"""Character classes and mappings, read from the engines that the references use.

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
_BLOCK = 512


@cache
def every_character() -> str:
    points = np.concatenate([np.arange(0xD800), np.arange(0xE000, 0x110000)])
    return points.astype("<u4").tobytes().decode("utf-32-le")


def ranges_of(members: Iterable[str]) -> Ranges:
    points = np.sort(np.frombuffer("".join(members).encode("utf-32-le"), "<u4")).astype(int)
    runs = np.split(points, np.flatnonzero(np.diff(points) != 1) + 1)
    return tuple((int(run[0]), int(run[-1])) for run in runs if len(run))


def others(members: Iterable[str]) -> Ranges:
    """The characters that are not among `members`."""
    is_other = np.ones(0x110000, bool)
    is_other[0xD800:0xE000] = False
    is_other[np.frombuffer("".join(members).encode("utf-32-le"), "<u4")] = False
    return ranges_of(np.flatnonzero(is_other).astype("<u4").tobytes().decode("utf-32-le"))


def changes(transform: Transform, before: str = "", after: str = "") -> Iterator[tuple[str, str]]:
    """Each character for which `before + character + after` changes, and what that becomes."""
    everything = every_character()
    for start in range(0, len(everything), _BLOCK):
        block = everything[start : start + _BLOCK]
        # Most blocks hold no change at all. No transform joins anything to a bar.
        joined = before + f"{after}|{before}".join(block) + after
        if (changed := transform(joined)) == joined:
            continue
        probes, results = [before + character + after for character in block], changed.split("|")
        if len(results) != len(block) or "|" in block:
            results = list(map(transform, probes))
        yield from (
            (c, new) for c, old, new in zip(block, probes, results, strict=True) if old != new
        )


@cache
def oniguruma_class(atom: str) -> Ranges:
    r"""The characters that an atom such as `\p{L}` matches in a `tokenizers` pattern."""
    remove = normalizers.Replace(Regex(f"(?:(?!{atom})[\\s\\S]){{1,1000}}"), "")
    return ranges_of(remove.normalize_str(every_character()))


def _inner_runs(splitter: pre_tokenizers.PreTokenizer) -> Ranges:
    # Runs alternate, and the first one, from NUL, is outside the class.
    return ranges_of(run for run, _ in splitter.pre_tokenize_str(every_character())[1::2])


@cache
def rust_numbers() -> Ranges:
    return _inner_runs(pre_tokenizers.Digits(individual_digits=False))


@cache
def rust_punctuation() -> Ranges:
    return _inner_runs(pre_tokenizers.Punctuation("contiguous"))


@cache
def rust_word() -> Ranges:
    r"""Rust's `\w`: the characters beside which a `single_word` token is not found."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer.add_tokens([AddedToken("\0\0", single_word=True)])

    def marked(text: str) -> str:
        found = tokenizer.encode_batch_fast([text])[0].ids.count(1)
        return text if found == text.count("\0\0") else ""

    return ranges_of(character for character, _ in changes(marked, " ", "\0\0"))


@cache
def re2_class(atoms: str) -> Ranges:
    """The characters that a pattern matches in KerasHub's graph."""
    import tensorflow as tf

    with tf.init_scope():
        rest = tf.strings.regex_replace(every_character(), f"(?:{atoms})+", "")
        return others(rest.numpy().decode())
