"""The `normalizer` of a `tokenizer.json`, as steps."""

import base64
from collections.abc import Iterator
from functools import cache
from typing import Any

from tokenizers import normalizers

from tfexport.tokenizer.description import MapCharacters, Pattern, Prefix, Replace, Step
from tfexport.tokenizer.re2 import any_of
from tfexport.tokenizer.reading.charsmap import read_charsmap
from tfexport.tokenizer.reading.classes import WHITE_SPACE
from tfexport.tokenizer.reading.normal_forms import mapping, normal_form
from tfexport.tokenizer.reading.patterns import read_pattern
from tfexport.tokenizer.reading.refusal import refuse


def read_normalizer(config: dict[str, Any] | None) -> Iterator[Step]:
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
            white = any_of(WHITE_SPACE) + "+"
            sides = {"strip_left": rf"\A{white}", "strip_right": rf"{white}\z"}
            yield from (Replace(Pattern(sides[side]), "") for side in sides if config[side])
        case "Precompiled":
            yield read_charsmap(base64.b64decode(config["precompiled_charsmap"]))
        case kind:
            refuse(f"the {kind} normalizer")


@cache
def _each_character(kind: str, *options: bool) -> MapCharacters:
    return mapping(getattr(normalizers, kind)(*options).normalize_str)


def _bert(config: dict[str, Any]) -> Iterator[Step]:
    clean, chinese, lower = (config[k] for k in ("clean_text", "handle_chinese_chars", "lowercase"))
    if lower if config["strip_accents"] is None else config["strip_accents"]:
        yield _each_character("BertNormalizer", clean, chinese, False, False)
        yield normal_form("rust", "NFD")
        yield _each_character("BertNormalizer", False, False, True, lower)
    else:
        yield _each_character("BertNormalizer", clean, chinese, False, lower)
