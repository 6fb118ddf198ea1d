"""Reads the `added_tokens` of a pipeline into steps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tfexport.tokenizer.description import AddedToken, FindAdded
from tfexport.tokenizer.reading.character_classes import WHITE_SPACE, Transform, rust_word
from tfexport.tokenizer.reading.refusal import refuse


def _read_token(config: dict[str, Any]) -> AddedToken:
    flags = {flag: config[flag] for flag in ("special", "lstrip", "rstrip", "single_word")}
    return AddedToken(config["content"], config["id"], **flags)


def read_added_tokens(
    configs: Sequence[dict[str, Any]], normalize: Transform = str
) -> Iterator[FindAdded]:
    """Yields one search for all these tokens, as `tokenizers` makes, unless there are none."""
    tokens: dict[str, AddedToken] = {}
    for token in map(_read_token, configs):
        text = normalize(token.text)
        if not text or text in tokens:
            refuse(f"the added token {token.text!r}, which normalizes to nothing or to another")
        tokens[text] = replace(token, text=text)
    if any(token.rstrip for token in tokens.values()):
        for text in tokens:
            # `tokenizers` would give the same white space to both.
            if any(low <= ord(text[0]) <= high for low, high in WHITE_SPACE):
                refuse(f"the added token {text!r} beside one with rstrip")
    if tokens:
        has_single_word = any(token.single_word for token in tokens.values())
        word_characters = rust_word() if has_single_word else ()
        yield FindAdded(tuple(tokens.values()), WHITE_SPACE, word_characters)


def find_one_by_one(configs: Sequence[dict[str, Any]]) -> Iterator[FindAdded]:
    """Yields searches that look for one token after another, as KerasHub does.

    Tokens that cannot overlap share a search.
    """
    searches: list[list[AddedToken]] = []
    for token in map(_read_token, configs):
        if not searches or any(_can_overlap(token.text, other.text) for other in searches[-1]):
            searches.append([])
        searches[-1].append(token)
    return (FindAdded(tuple(tokens)) for tokens in searches)


def _can_overlap(a: str, b: str) -> bool:
    """Tells whether a match of `a` and a match of `b` can share a character of some text."""
    if a[0] not in b and b[0] not in a:
        return False
    sizes = range(1, min(len(a), len(b)))
    return a in b or b in a or any(a.endswith(b[:n]) or b.endswith(a[:n]) for n in sizes)
