"""A tokenizer as a side, through Hugging Face `tokenizers` and with no graph.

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


def side_of(name: str, match: str, pipeline: Pipeline) -> Side | None:
    """None if the library cannot load it either."""
    try:
        tokenizer = pipeline.tokenizer()
    except Exception:
        return None
    return library_side(name, match, tokenizer, _entries(tokenizer, pipeline.config))


def library_side(name: str, match: str, tokenizer: Tokenizer, entries: Entries) -> Side:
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
        return [_in_bytes(row, t.encode(), entries) for row, t in zip(rows, texts, strict=True)]

    return Side(name, match, "tokenizers", encode, entries)


def _in_bytes(row: Encoding, data: bytes, entries: Entries) -> TokenSpans:
    ids = row.ids
    characters = np.flatnonzero(np.frombuffer(data + b"\0", np.uint8) & 0xC0 != 0x80)
    offsets = characters[np.array(row.offsets, np.int64).reshape(-1, 2)]
    start, end = np.maximum.accumulate(offsets).T
    runs = np.flatnonzero(np.r_[True, start[1:] >= end[:-1], True]).tolist()
    for first, stop in pairwise(runs):
        if stop - first > 1:
            low, high = start[first], end[stop - 1]
            spelled = [entries[id_][1] for id_ in ids[first:stop]]
            # With a prefix space, the tokens spell one byte more than the text has.
            if b"".join(spelled) in (data[low:high], b" " + data[low:high]):
                cuts = np.cumsum([0, *map(len, spelled)])
                cuts = np.maximum(high - cuts[-1] + cuts, low)
                start[first:stop], end[first:stop] = cuts[:-1], cuts[1:]
            else:
                start[first:stop], end[first:stop] = low, high
    return TokenSpans(np.array(ids, np.int64), start, end)


def _entries(tokenizer: Tokenizer, config: dict[str, Any]) -> Entries:
    model = config["model"]
    steps = [s for key in ("normalizer", "pre_tokenizer", "decoder") for s in _steps(config[key])]
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    space = next((step["replacement"] for step in steps if step["type"] == "Metaspace"), "▁")
    prefix, suffix = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
    added = {token["content"] for token in config["added_tokens"]}

    def spelled(piece: str) -> bytes:
        if piece in added:
            return piece.encode()
        if model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        before = b" " if prefix and not piece.startswith(prefix) else b""
        after = b" " if suffix and piece.endswith(suffix) else b""
        piece = piece.removeprefix(prefix or "").removesuffix(suffix or "")
        body = unspell(piece) if is_byte_level else None
        return before + (body or piece.replace(space, " ").encode()) + after

    ids = tokenizer.get_vocab()
    # A Unigram vocabulary is a list, which may hold one piece twice.
    listed = model["vocab"] if isinstance(model["vocab"], list) else []
    pieces = {i: entry[0] for i, entry in enumerate(listed)} | {i: p for p, i in ids.items()}
    return {id_: (piece, spelled(piece)) for id_, piece in pieces.items()}


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step:
        yield step
        for key in ("normalizers", "pretokenizers", "decoders"):
            for inner in step.get(key, ()):
                yield from _steps(inner)
