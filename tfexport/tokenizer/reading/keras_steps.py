"""The pre-tokenizers of our own that stand for KerasHub's (`pipeline.py`), as steps."""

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
from tfexport.tokenizer.reading.added_tokens import find, find_in_turn
from tfexport.tokenizer.reading.classes import Transform
from tfexport.tokenizer.reading.normal_forms import Engine, mapping, normal_form, transform
from tfexport.tokenizer.reading.refusal import refuse

# RE2's \s, and the four spaces that KerasHub adds to it.
_SPACES = "\t\n\f\r \xa0\u2009\u202f\u3000"


def keras_patterns(config: dict[str, Any], added: list[dict[str, Any]]) -> Iterator[Step]:
    for token in added:
        if set(token["content"]) & set(_SPACES):
            refuse(f"white space in the special token {token['content']!r}")
    if config["add_prefix_space"]:
        yield Prefix(" ", "row")
    yield from find_in_turn(added)
    spaces = tuple((ord(space), ord(space)) for space in _SPACES)
    yield RuleSplit("keras", _ranges(config["letters"]), _ranges(config["numbers"]), spaces)
    if config.get("strips_words"):
        yield Replace(Pattern(r"\A[\t-\r ]+|[\t-\r ]+\z"), "")


def keras_word_piece(config: dict[str, Any], added: list[dict[str, Any]]) -> Iterator[Step]:
    engine: Engine = "python" if config["engine"] == "python" else "icu"
    texts = [token["content"] for token in added]
    for text in texts:
        # KerasHub tries them in the order of a set, and splits CJK text before it looks.
        if not text.isascii() or any(other != text and other.startswith(text) for other in texts):
            refuse(f"the special token {text!r}, which is not ASCII or is the start of another")
    if config["strip_accents"]:
        yield normal_form(engine, "NFD")
        yield _removal(config["accents"])
    yield from find(added)
    yield ClassSplit(_ranges(config["dropped"]), _ranges(config["isolated"]))
    if config["lowercase"] and engine == "icu":
        yield from (_case_folding(engine), normal_form(engine, "NFC"))
    elif config["lowercase"]:
        compatible = normal_form(engine, "NFKC")
        yield from (compatible, _case_folding(engine), compatible, _removal(config["ignorable"]))


@cache
def _case_folding(engine: Engine) -> MapCharacters:
    fold: Transform = transform(engine, "NFKC_Casefold") if engine == "icu" else str.casefold
    return mapping(fold)


def _removal(ranges: list[list[int]]) -> MapCharacters:
    return MapCharacters(tuple((p, "") for low, high in ranges for p in range(low, high + 1)))


def _ranges(ranges: list[list[int]]) -> Ranges:
    return tuple((low, high) for low, high in ranges)
