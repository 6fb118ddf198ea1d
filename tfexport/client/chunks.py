"""Cuts texts into spans that each fit a number of tokens.

A part of a text need not have the tokens that it has within the whole. So each chunk is tokenized
from its own start, and once more when its end is chosen. All texts take these steps side by side.
"""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import regex

from tfexport.client.results import in_characters, trim
from tfexport.client.sender import Sender, is_error
from tfexport.errors import InputError, RowError
from tfexport.format.manifest import Manifest
from tfexport.format.signatures import Tensors

_SENTENCE_END = regex.compile(
    r"""\p{Sentence_Terminal}[\p{Pe}\p{Pf}"']*(?=\s)|[。！？।][\p{Pe}\p{Pf}]*|\n|(?=\n)"""
)
_WORD_END = regex.compile(r"(?=\s)|(?<=\s|[、，；])")
_GRAPHEME = regex.compile(r"\X")
# Few tokens have more characters than this. Where they do, more of the text is sent.
_TOKEN_CHARACTERS = 6


class Span(NamedTuple):
    """The chunk is `text[start:end]`."""

    start: int
    end: int


def room_of(manifest: Manifest) -> int:
    """The tokens that a text may have beside its special tokens and the longest prompt."""
    if not (encoder := manifest.encoder):
        raise InputError(
            "This export has no model whose window could size a chunk. Give max_tokens."
        )
    prompt = manifest.sentence.prompt_tokens if manifest.sentence else 0
    return encoder.window - len(encoder.prefix) - len(encoder.suffix) - prompt


def chunks(sender: Sender, texts: Sequence[Any], most: int, overlap: int) -> list[Any]:
    results: list[Any] = [None] * len(texts)
    decoded = (x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in texts)
    plans = {row: _spans(text, most, overlap) for row, text in enumerate(decoded)}
    replies: dict[int, Any] = dict.fromkeys(plans)
    while replies:
        asked = {}
        for row, reply in replies.items():
            try:
                asked[row] = plans[row].throw(reply) if is_error(reply) else plans[row].send(reply)
            except StopIteration as done:
                results[row] = done.value
            except RowError as error:
                results[row] = sender.failed(row, error.message)
        found = replace(sender, returns_errors=True).each(_ends, "offsets", asked.values())
        replies = dict(zip(asked, found, strict=True))
    return results


def _ends(row: Tensors) -> list[int]:
    return in_characters(row["text"], trim(row, "end"))


def _spans(text: str, most: int, overlap: int) -> Generator[str, list[int], list[Span]]:
    """It yields a text, and is sent the character at which each of its tokens ends."""
    found, start, covered = list[Span](), 0, 0
    while covered < len(text):
        reach = _TOKEN_CHARACTERS * (most + 8)
        while len(ends := (yield text[start : start + reach])) <= most:
            if start + reach >= len(text):
                return [*found, Span(start, len(text))]
            reach *= 2
        part = text[start : start + reach]
        for cut in _cuts(part, ends[:most], ends[(most + overlap) // 2], covered - start):
            if len(own := (yield part[:cut])) <= most:
                found.append(Span(start, covered := start + cut))
                start += _opening(part[:cut], own, overlap)
                break
        else:
            if start == covered:
                message = f"one character has more than {most} tokens; raise max_tokens"
                raise RowError(0, f"invalid_option: {message}")
            # The overlap left no room for anything new.
            start = covered
    return found


def _cuts(part: str, ends: list[int], late: int, least: int) -> list[int]:
    """Where a chunk may end, from the best place down. One that is not `late` wastes room."""
    sentences, words, graphemes = (
        {match.end() for match in pattern.finditer(part, 0, ends[-1] + 2)}
        for pattern in (_SENTENCE_END, _WORD_END, _GRAPHEME)
    )

    def merit(cut: int) -> tuple[Any, ...]:
        is_good = cut in sentences or cut in words
        return cut in graphemes, is_good, cut >= late and cut in sentences, cut

    places = {*ends, *sentences, *words, least + 1}
    return sorted((x for x in places if least < x <= max(ends[-1], least + 1)), key=merit)[::-1]


def _opening(chunk: str, ends: list[int], overlap: int) -> int:
    """Where the next chunk starts in this one: at a word, if the shared tokens have one."""
    shared = [end for end in ends[-overlap - 1 : -1] if 0 < end < len(chunk)] if overlap else []
    graphemes = {match.end() for match in _GRAPHEME.finditer(chunk)} if shared else set()
    shared = [end for end in shared if end in graphemes]
    words = (end for end in shared if _WORD_END.match(chunk, end))
    return next(words, next(iter(shared), len(chunk)))
