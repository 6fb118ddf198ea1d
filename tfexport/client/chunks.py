"""Cuts texts into spans that each fit a number of tokens.

A part of a text need not have the tokens that it has within the whole. So each chunk is tokenized
from its own start, and once more when its end is chosen. All texts take these steps side by side.
"""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import regex

from tfexport.client.results import to_character_offsets, trim
from tfexport.client.sender import Failure, Sender, is_error
from tfexport.errors import InputError, RowError
from tfexport.format.manifest import Manifest
from tfexport.format.payloads import Tensors

_SENTENCE_END = regex.compile(
    r"""\p{Sentence_Terminal}[\p{Pe}\p{Pf}"']*(?=\s)|[。！？।][\p{Pe}\p{Pf}]*|\n|(?=\n)"""
)
_WORD_END = regex.compile(r"(?=\s)|(?<=\s|[、，；])")
_GRAPHEME = regex.compile(r"\X")
# Few tokens have more characters than this. Where they do, more of the text is sent.
_CHARACTERS_PER_TOKEN = 6
# Text for this many more tokens is sent, since the tokens at the end of a prefix may be cut short.
_SPARE_TOKENS = 8
# The patterns need to see this many characters past a cut.
_LOOKAHEAD_CHARACTERS = 2


class Span(NamedTuple):
    """This is the chunk `text[start:end]` of a text."""

    start: int
    end: int


def max_chunk_tokens(manifest: Manifest) -> int:
    """Returns how many tokens fit in the window beside special tokens and the longest prompt."""
    if not (encoder := manifest.encoder):
        raise InputError(
            "This export has no model whose window could size a chunk. Give max_tokens."
        )
    prompt_tokens = manifest.sentence.prompt_tokens if manifest.sentence else 0
    return encoder.window - len(encoder.prefix) - len(encoder.suffix) - prompt_tokens


def chunks(
    sender: Sender[Failure], texts: Sequence[str | bytes], max_tokens: int, overlap: int
) -> list[list[Span] | Failure]:
    """Returns the spans of each text. Each round tokenizes one part of every unfinished text."""
    results: list[Any] = [None] * len(texts)
    decoded = (x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in texts)
    splitters = [_split_text(text, max_tokens, overlap) for text in decoded]
    # A generator is started by sending it None.
    replies: dict[int, Any] = dict.fromkeys(range(len(splitters)))
    while replies:
        to_tokenize = {}
        for row, reply in replies.items():
            try:
                if is_error(reply):
                    to_tokenize[row] = splitters[row].throw(reply)
                else:
                    to_tokenize[row] = splitters[row].send(reply)
            except StopIteration as done:
                results[row] = done.value
            except RowError as error:
                results[row] = sender.failed(row, error.message)
        token_ends = replace(sender, returns_errors=True).each(
            _token_ends, "offsets", to_tokenize.values()
        )
        replies = dict(zip(to_tokenize, token_ends, strict=True))
    return results


def _token_ends(row: Tensors) -> list[int]:
    """Returns the character at which each token of a row of `offsets` ends, `[tokens]`."""
    return to_character_offsets(row["text"], trim(row, "end"))


def _split_text(text: str, max_tokens: int, overlap: int) -> Generator[str, list[int], list[Span]]:
    """Returns the spans of one text.

    It yields each part that it needs tokenized, and is sent the character at which each of that
    part's tokens ends.
    """
    spans: list[Span] = []
    # The next chunk starts at `start`, which with an overlap is before the end of the last one.
    start = covered = 0
    while covered < len(text):
        prefix_length = _CHARACTERS_PER_TOKEN * (max_tokens + _SPARE_TOKENS)
        while True:
            prefix = text[start : start + prefix_length]
            ends = yield prefix
            if len(ends) > max_tokens:
                break
            if start + prefix_length >= len(text):
                return [*spans, Span(start, len(text))]
            prefix_length *= 2
        halfway = ends[(max_tokens + overlap) // 2]
        for cut in _ranked_cuts(prefix, ends[:max_tokens], halfway, covered - start):
            chunk = prefix[:cut]
            chunk_ends = yield chunk
            if len(chunk_ends) <= max_tokens:
                covered = start + cut
                spans.append(Span(start, covered))
                start += _next_start(chunk, chunk_ends, overlap)
                break
        else:
            if start == covered:
                message = f"one character has more than {max_tokens} tokens; raise max_tokens"
                raise RowError(0, f"invalid_option: {message}")
            # The overlap left no room for anything new.
            start = covered
    return spans


def _ranked_cuts(text: str, token_ends: list[int], halfway: int, covered: int) -> list[int]:
    """Returns the places in `text` where a chunk may end, the best first.

    Each is past the `covered` characters that the last chunk has. The end of a sentence is
    preferred only from `halfway` on, since an earlier cut wastes room.
    """
    search_end = token_ends[-1] + _LOOKAHEAD_CHARACTERS
    sentences, words, graphemes = (
        {match.end() for match in pattern.finditer(text, 0, search_end)}
        for pattern in (_SENTENCE_END, _WORD_END, _GRAPHEME)
    )

    def preference(cut: int) -> tuple[bool, bool, bool, int]:
        is_boundary = cut in sentences or cut in words
        return cut in graphemes, is_boundary, cut >= halfway and cut in sentences, cut

    first_cut = covered + 1
    last_cut = max(token_ends[-1], first_cut)
    candidates = {*token_ends, *sentences, *words, first_cut}
    cuts = [cut for cut in candidates if first_cut <= cut <= last_cut]
    return sorted(cuts, key=preference, reverse=True)


def _next_start(chunk: str, token_ends: list[int], overlap: int) -> int:
    """Returns where the next chunk starts in this one: at a word, if the overlap has one."""
    if not overlap:
        return len(chunk)
    starts = [end for end in token_ends[-overlap - 1 : -1] if 0 < end < len(chunk)]
    graphemes = {match.end() for match in _GRAPHEME.finditer(chunk)} if starts else set()
    starts = [start for start in starts if start in graphemes]
    for start in starts:
        if _WORD_END.match(chunk, start):
            return start
    return starts[0] if starts else len(chunk)
