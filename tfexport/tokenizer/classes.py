"""Character classes, read from the engines that the references use.

Oniguruma, Rust and RE2 each know their own version of Unicode. Asking them about every code
point at export keeps the graph equal to its reference, whatever version the server has.
"""

from functools import cache

import numpy as np
from tokenizers import Regex, normalizers, pre_tokenizers

from tfexport.tokenizer.description import Ranges


@cache
def every_character() -> str:
    points = np.concatenate([np.arange(0xD800), np.arange(0xE000, 0x110000)])
    return points.astype("<u4").tobytes().decode("utf-32-le")


def _ranges(members: str) -> Ranges:
    points = np.frombuffer(members.encode("utf-32-le"), "<u4").astype(int)
    runs = np.split(points, np.flatnonzero(np.diff(points) != 1) + 1)
    return tuple((int(run[0]), int(run[-1])) for run in runs if len(run))


@cache
def oniguruma_class(name: str) -> Ranges:
    r"""What a class such as `\p{L}` matches in a `tokenizers` pattern."""
    keep = normalizers.Replace(Regex(f"[^{name}]+"), "")
    return _ranges(keep.normalize_str(every_character()))


@cache
def rust_numbers() -> Ranges:
    """What the `Digits` pre-tokenizer counts as a digit."""
    runs = pre_tokenizers.Digits(individual_digits=False).pre_tokenize_str(every_character())
    # Runs alternate, and the first one, from NUL, holds no digit.
    return _ranges("".join(run for run, _ in runs[1::2]))


@cache
def re2_class(name: str) -> Ranges:
    """What a class matches in KerasHub's graph."""
    import tensorflow as tf

    with tf.init_scope():
        kept = tf.strings.regex_replace(every_character(), f"[^{name}]+", "")
        return _ranges(kept.numpy().decode())
