"""Real text from Python's own installation, and generated text that is hard to split."""

import random
import sysconfig
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

from hypothesis import strategies as st

FRAGMENTS = [
    *"     \n\n\t\r\v\f\x85\xa0\u2003\u2009\u202f\u3000''''sdtmST12٣½!.-/é你😀\u0301\x00\x04६Ĵ",
    *("re", "ve", "ll", "the", "A", "<|endoftext|>", "<|", " \xa0\u2009\u202f\u3000", "\r\n"),
]

any_text = st.one_of(st.text(), st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join))


def tricky(count, seed=0):
    generator = random.Random(seed)
    return ["".join(generator.choices(FRAGMENTS, k=generator.randint(0, 9))) for _ in range(count)]


def prose():
    return "".join(topics[name] for name in sorted(topics))


@cache
def real():
    """Over a megabyte of the language reference and the standard library, in pieces."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = prose()[:500_000] + "".join(f.read_text("utf-8") for f in files)[:600_000]
    assert len(text.encode()) > 2**20
    return [text[start : start + 2000] for start in range(0, len(text), 2000)]


def every_code_point(context, skip=""):
    """Each character in `context`, 128 of them to a text."""
    points = [chr(p) for p in range(0x110000) if not 0xD800 <= p < 0xE000 and chr(p) not in skip]
    runs = (points[start : start + 128] for start in range(0, len(points), 128))
    return ["".join(context.replace("@", point) for point in run) for run in runs]
