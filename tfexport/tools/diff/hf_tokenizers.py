"""Opens a tokenizer as a side, through Hugging Face `tokenizers` and with no graph.

That library gives offsets in characters, so the tokens of a split character overlap. Where their
bytes spell the text, they get exact offsets. Where they do not, they share one span.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from tfexport.errors import InputError, brief
from tfexport.tokenizer.alignment.offsets import TokenSpans
from tfexport.tokenizer.alphabet import unspell
from tfexport.tokenizer.pipeline import Pipeline
from tfexport.tools.diff.side import Entries, Side
from tfexport.tools.diff.spans import starts_character


def side_of(name: str, match: str, pipeline: Pipeline) -> Side | None:
    """Returns `pipeline` as a side, or None if `tokenizers` cannot load it."""
    try:
        tokenizer = pipeline.tokenizer()
    except Exception:
        return None
    return library_side(name, match, tokenizer, _entries(tokenizer, pipeline.config))


def library_side(name: str, match: str, tokenizer: Tokenizer, entries: Entries) -> Side:
    """Returns `tokenizer` as a side, after turning off its template, padding and truncation."""
    # A post-processor would trim spaces off the offsets.
    tokenizer.post_processor = None
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def encode(texts: Sequence[str]) -> list[TokenSpans]:
        try:
            rows = tokenizer.encode_batch(list(texts), add_special_tokens=False)
        except Exception as error:
            # The Rust library raises plain `Exception`.
            raise InputError(
                f"{name} cannot tokenize this text: {brief(error)}. Correct its tokenizer.json."
            ) from error
        return [
            _in_bytes(row, text.encode(), entries) for row, text in zip(rows, texts, strict=True)
        ]

    return Side(name, match, "tokenizers", encode, entries)


def _in_bytes(row: Encoding, data: bytes, entries: Entries) -> TokenSpans:
    """Returns the tokens of `row` with byte offsets into `data`, the text in UTF-8."""
    ids = row.ids
    character_starts = np.flatnonzero(starts_character(data))
    offsets = character_starts[np.array(row.offsets, np.int64).reshape(-1, 2)]
    start, end = np.maximum.accumulate(offsets).T
    # A run of tokens that overlap lies between two of these indices.
    run_bounds = np.flatnonzero(np.r_[True, start[1:] >= end[:-1], True]).tolist()
    for first, stop in pairwise(run_bounds):
        if stop - first > 1:
            run_start, run_end = start[first], end[stop - 1]
            spelled = [entries[id_][1] for id_ in ids[first:stop]]
            # With a prefix space, the tokens spell one byte more than the text has.
            if b"".join(spelled) in (data[run_start:run_end], b" " + data[run_start:run_end]):
                cuts = np.cumsum([0, *map(len, spelled)])
                cuts = np.maximum(run_end - cuts[-1] + cuts, run_start)
                start[first:stop], end[first:stop] = cuts[:-1], cuts[1:]
            else:
                start[first:stop], end[first:stop] = run_start, run_end
    return TokenSpans(np.array(ids, np.int64), start, end)


def _entries(tokenizer: Tokenizer, config: dict[str, Any]) -> Entries:
    """Works out each id's piece and bytes from `config`, without running a decoder."""
    model = config["model"]
    steps: list[dict[str, Any]] = []
    for section in ("normalizer", "pre_tokenizer", "decoder"):
        steps += _steps(config[section])
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    space = next((step["replacement"] for step in steps if step["type"] == "Metaspace"), "▁")
    prefix = model.get("continuing_subword_prefix")
    suffix = model.get("end_of_word_suffix")
    added = {token["content"] for token in config["added_tokens"]}

    def spelled(piece: str) -> bytes:
        if piece in added:
            return piece.encode()
        if model.get("byte_fallback") and (byte := re.fullmatch("<0x([0-9A-F]{2})>", piece)):
            return bytes.fromhex(byte[1])
        before = b" " if prefix and not piece.startswith(prefix) else b""
        after = b" " if suffix and piece.endswith(suffix) else b""
        piece = piece.removeprefix(prefix or "").removesuffix(suffix or "")
        body = unspell(piece) if is_byte_level else None
        return before + (body or piece.replace(space, " ").encode()) + after

    ids = tokenizer.get_vocab()
    # A Unigram vocabulary is a list, which may hold one piece twice.
    listed = model["vocab"] if isinstance(model["vocab"], list) else []
    pieces = {id_: piece for id_, (piece, _) in enumerate(listed)}
    pieces |= {id_: piece for piece, id_ in ids.items()}
    return {id_: (piece, spelled(piece)) for id_, piece in pieces.items()}


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Yields a section of a `tokenizer.json`, and every step that is nested in it."""
    if step:
        yield step
        for key in ("normalizers", "pretokenizers", "decoders"):
            for inner in step.get(key, ()):
                yield from _steps(inner)
