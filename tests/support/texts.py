"""Real text from Python's own installation, and generated text that is hard to split."""

import random
import sysconfig
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from pydoc_data.topics import topics

import regex
from hypothesis import strategies as st

FRAGMENTS = [
    *"     \n\n\t\r\v\f\x85\xa0\u2003\u2009\u202f\u3000''''sdtmST12٣½!.-/é你😀\u0301\x00\x04६Ĵ",
    *("re", "ve", "ll", "the", "A", "<|endoftext|>", "<|", " \xa0\u2009\u202f\u3000", "\r\n"),
]

any_text = st.one_of(st.text(), st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join))


def tricky(count, seed=0):
    generator = random.Random(seed)
    return ["".join(generator.choices(FRAGMENTS, k=generator.randint(0, 9))) for _ in range(count)]


# What normalizers, graphemes and added tokens go wrong on.
UNICODE_FRAGMENTS = [
    *"aaeAE<  \n\r\t.-_1\x00\x01éÅẞİΣςﬁ™©½¨",
    *"ｶﾞかが각\u1100\u1161\u11a8\u3164\uf900你▁\u200b\u200d\xad",
    *"\u0301\u0301\u0323\u0307\u0338\u0340\u0344\u0345\u3099\u0600\u0f73\u0b47\u0b3e\ufe0f",
    *"क\u0958\u094d\u093c\u1ab5\u07fd\U000105d2\U00011935\U00011930\U0001d165\U0001d15e😀\ufffd",
    *("DON'T", "1234567", "\r\n\r\n", "<s>", "<mask>", "[MASK]", "<unk>", "---", "000", "##"),
]


def unicode_soup(count, seed=0):
    generator = random.Random(seed)
    sizes = (generator.randint(1, 8) for _ in range(count))
    return ["".join(generator.choices(UNICODE_FRAGMENTS, k=size)) for size in sizes]


def prose():
    return "".join(topics[name] for name in sorted(topics))


@cache
def real():
    """Over a megabyte of the language reference and the standard library, in pieces."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = prose()[:500_000] + "".join(f.read_text("utf-8") for f in files)[:600_000]
    assert len(text.encode()) > 2**20
    return [text[start : start + 2000] for start in range(0, len(text), 2000)]


@cache
def many_scripts(size=6000):
    """Django's translators' sentences: about `size` characters in each of twelve languages."""
    home, rows = Path(distribution("django").locate_file("django")), []
    for language in ["ar", "el", "fa", "he", "hi", "ja", "ko", "ru", "ta", "th", "vi", "zh_Hans"]:
        files = sorted(home.glob(f"**/locale/{language}/LC_MESSAGES/django.po"))
        lines = (line for file in files for line in file.read_text("utf-8").split("\n"))
        text = "\n".join(line.partition('"')[2][:-1] for line in lines if not line.isascii())[:size]
        assert len(text) > 1000
        rows += [text[start : start + 500] for start in range(0, len(text), 500)]
    return rows


@cache
def _points(thinned):
    points = [chr(p) for p in range(0x110000) if not 0xD800 <= p < 0xE000]
    alike = regex.compile(r"[\p{Cn}\p{Co}\p{Unified_Ideograph}가-힣]")
    return [c for c in points if not (thinned and ord(c) % 251 and alike.match(c))]


def every_code_point(context, skip="", thinned=False):
    """Each character in `context`, 128 of them to a text.

    `thinned` keeps one in 251 of the ideographs, Hangul syllables and unassigned or private ones.
    """
    points = [point for point in _points(thinned) if point not in skip]
    runs = (points[start : start + 128] for start in range(0, len(points), 128))
    return ["".join(context.replace("@", point) for point in run) for run in runs]
