"""Reads the pre-tokenizers of our own that stand for KerasHub's (`pipeline.py`) into steps."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from tfexport.tokenizer.description import (
    ClassSplit,
    MapCharacters,
    Pattern,
    Prefix,
    Ranges,
    Replace,
    RuleSplit,
    Step,
)
from tfexport.tokenizer.reading.added_tokens import find_one_by_one, read_added_tokens
from tfexport.tokenizer.reading.normal_forms import (
    Engine,
    character_map,
    normal_form,
    normalizer_of,
)
from tfexport.tokenizer.reading.refusal import refuse

# These are RE2's \s, and the four spaces that KerasHub adds to it.
_SPACES = "\t\n\f\r \xa0\u2009\u202f\u3000"


def read_keras_patterns(config: dict[str, Any], added: list[dict[str, Any]]) -> Iterator[Step]:
    """Yields the steps of a `KerasPatterns` pre-tokenizer, which is KerasHub's for BPE."""
    for token in added:
        if set(token["content"]) & set(_SPACES):
            refuse(f"white space in the special token {token['content']!r}")
    if config["add_prefix_space"]:
        yield Prefix(" ", "row")
    yield from find_one_by_one(added)
    spaces = tuple((ord(space), ord(space)) for space in _SPACES)
    yield RuleSplit("keras", _ranges(config["letters"]), _ranges(config["numbers"]), spaces)
    if config.get("strips_words"):
        yield Replace(Pattern(r"\A[\t-\r ]+|[\t-\r ]+\z"), "")


def read_keras_word_piece(config: dict[str, Any], added: list[dict[str, Any]]) -> Iterator[Step]:
    """Yields the steps of a `KerasWordPiece` pre-tokenizer, which also normalizes."""
    engine: Engine = "python" if config["engine"] == "python" else "icu"
    texts = [token["content"] for token in added]
    for text in texts:
        # KerasHub tries them in the order of a set, and splits CJK text before it looks.
        if not text.isascii() or any(other != text and other.startswith(text) for other in texts):
            refuse(f"the special token {text!r}, which is not ASCII or is the start of another")
    if config["strip_accents"]:
        yield normal_form(engine, "NFD")
        yield _removal(config["accents"])
    yield from read_added_tokens(added)
    yield ClassSplit(_ranges(config["dropped"]), _ranges(config["isolated"]))
    if config["lowercase"] and engine == "icu":
        yield _case_folding(engine)
        yield normal_form(engine, "NFC")
    elif config["lowercase"]:
        yield normal_form(engine, "NFKC")
        yield _case_folding(engine)
        yield normal_form(engine, "NFKC")
        yield _removal(config["ignorable"])


@cache
def _case_folding(engine: Engine) -> MapCharacters:
    if engine == "icu":
        return character_map(normalizer_of(engine, "NFKC_Casefold"))
    return character_map(str.casefold)


def _removal(ranges: list[list[int]]) -> MapCharacters:
    """Returns a step that removes the characters in these inclusive ranges."""
    code_points = (point for low, high in ranges for point in range(low, high + 1))
    return MapCharacters(tuple((point, "") for point in code_points))


def _ranges(ranges: list[list[int]]) -> Ranges:
    return tuple((low, high) for low, high in ranges)
