"""Reads the `normalizer` of a `tokenizer.json` into steps."""

import base64
from collections.abc import Iterator
from functools import cache
from typing import Any

from tokenizers import normalizers

from tfexport.tokenizer.description import MapCharacters, Pattern, Prefix, Replace, Step
from tfexport.tokenizer.re2_syntax import any_of
from tfexport.tokenizer.reading.character_classes import WHITE_SPACE
from tfexport.tokenizer.reading.charsmap import read_charsmap
from tfexport.tokenizer.reading.normal_forms import character_map, normal_form
from tfexport.tokenizer.reading.patterns import read_pattern
from tfexport.tokenizer.reading.refusal import refuse


def read_normalizer(config: dict[str, Any] | None) -> Iterator[Step]:
    """Yields the steps that do what the normalizer does, in order."""
    if not config:
        return
    match config["type"]:
        case "Sequence":
            for inner in config["normalizers"]:
                yield from read_normalizer(inner)
        case "NFC" | "NFD" | "NFKC" | "NFKD" as form:
            yield normal_form("rust", form)
        case "Lowercase" | "StripAccents" | "Nmt" as kind:
            yield _each_character(kind)
        case "BertNormalizer":
            yield from _bert(config)
        case "Replace":
            yield Replace(read_pattern(config["pattern"]), config["content"])
        case "Prepend":
            yield Prefix(config["prepend"], "segment")
        case "Strip":
            white_space = any_of(WHITE_SPACE) + "+"
            if config["strip_left"]:
                yield Replace(Pattern(rf"\A{white_space}"), "")
            if config["strip_right"]:
                yield Replace(Pattern(rf"{white_space}\z"), "")
        case "Precompiled":
            yield read_charsmap(base64.b64decode(config["precompiled_charsmap"]))
        case kind:
            refuse(f"the {kind} normalizer")


@cache
def _each_character(kind: str, **options: bool) -> MapCharacters:
    """Returns the step for a normalizer of `tokenizers` that maps each character by itself."""
    return character_map(getattr(normalizers, kind)(**options).normalize_str)


def _bert(config: dict[str, Any]) -> Iterator[Step]:
    cleaning = {name: config[name] for name in ("clean_text", "handle_chinese_chars")}
    lowercase = config["lowercase"]
    strip_accents = lowercase if config["strip_accents"] is None else config["strip_accents"]
    if not strip_accents:
        yield _each_character(
            "BertNormalizer", **cleaning, strip_accents=False, lowercase=lowercase
        )
        return
    # Stripping accents starts with NFD, which reorders marks, and so is a step of its own.
    yield _each_character("BertNormalizer", **cleaning, strip_accents=False, lowercase=False)
    yield normal_form("rust", "NFD")
    no_cleaning = dict.fromkeys(cleaning, False)
    yield _each_character("BertNormalizer", **no_cleaning, strip_accents=True, lowercase=lowercase)
