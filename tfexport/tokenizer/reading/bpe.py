"""A BPE `model`, brought to bytes whether its symbols are bytes or characters."""

from collections.abc import Callable, Iterator
from typing import Any

from tfexport.errors import InputError
from tfexport.tokenizer.alphabet import unspell
from tfexport.tokenizer.description import UNKNOWN, WORD_END, Bpe, DropBytes, Replace, Step, Unknown
from tfexport.tokenizer.pipeline import Pipeline
from tfexport.tokenizer.reading.classes import others
from tfexport.tokenizer.reading.patterns import Atom, build
from tfexport.tokenizer.reading.refusal import refuse

# What KerasHub's graph gives for a byte with no entry.
MISSING_ID = -1
_BYTES = [bytes([byte]) for byte in range(256)]
_NEVER_IN_UTF8 = frozenset([0xC0, 0xC1, *range(0xF5, 0x100)])
_IN_UTF8 = [byte for byte in range(256) if byte not in _NEVER_IN_UTF8]
Merges = list[tuple[bytes, bytes]]


def read_bpe(pipeline: Pipeline) -> tuple[list[Step], Bpe]:
    """The model, and the steps that drop what it would skip."""
    config = pipeline.config["model"]
    for option in ("dropout", "continuing_subword_prefix"):
        if config.get(option):
            refuse(f"the BPE option {option}={config[option]!r}")
    vocabulary = config["vocab"]
    for left, right in config["merges"]:
        for piece in (left, right, left + right):
            if piece not in vocabulary:
                raise InputError(
                    f"The merge {left!r} + {right!r} needs {piece!r}, which is not in the "
                    "vocabulary. Use the vocabulary and the merges of one and the same model."
                )
    steps, model = _of_bytes(pipeline) if pipeline.is_byte_level else _of_characters(config)
    if model.ignores_merges and (steps or model.marks_word_end):
        refuse("ignore_merges, with a word suffix or symbols that are not in the vocabulary")
    return steps, model


def _converted(
    config: dict[str, Any], convert: Callable[[str], bytes | None]
) -> tuple[dict[bytes, int], Merges]:
    data = {piece: found for piece in config["vocab"] if (found := convert(piece))}
    merges = []
    for left, right in config["merges"]:
        if left in data and right in data:
            if data.get(left + right) != data[left] + data[right]:
                refuse(f"the merge {left!r} + {right!r}, which spells out its word suffix")
            merges.append((data[left], data[right]))
    return {found: config["vocab"][piece] for piece, found in data.items()}, merges


def _of_bytes(pipeline: Pipeline) -> tuple[list[Step], Bpe]:
    config = pipeline.config["model"]
    suffix = config.get("end_of_word_suffix") or ""

    def convert(piece: str) -> bytes | None:
        data = unspell(stem := piece.removesuffix(suffix))
        if not data or not _NEVER_IN_UTF8.isdisjoint(data):
            return None
        return data if stem == piece else data + WORD_END

    pieces, merges = _converted(config, convert)
    # The last byte of a word and its suffix start out as one symbol.
    endings = [(_BYTES[byte], WORD_END) for byte in _IN_UTF8] if suffix else []
    symbols = [*(_BYTES[byte] for byte in _IN_UTF8), *(a + b for a, b in endings)]
    missing = [symbol for symbol in symbols if symbol not in pieces]
    steps: list[Step] = []
    missing_id = MISSING_ID
    if missing and not pipeline.has_keras_patterns:
        unknown_id = _unknown_id(config)
        drops_with_suffix = suffix and unknown_id is None
        if config.get("byte_fallback") or config.get("fuse_unk") or drops_with_suffix:
            refuse(f"no entry for the byte {missing[0][:1]!r}, and options that depend on one")
        if unknown_id is None:
            steps.append(DropBytes(b"".join(missing)))
        else:
            missing_id = unknown_id
    pieces = dict.fromkeys([*_BYTES, *missing], missing_id) | pieces
    ignores_merges = bool(config.get("ignore_merges"))
    return steps, Bpe(tuple(pieces.items()), (*endings, *merges), bool(suffix), ignores_merges)


def _of_characters(config: dict[str, Any]) -> tuple[list[Step], Bpe]:
    if suffix := config.get("end_of_word_suffix"):
        refuse(f"the word suffix {suffix!r} without ByteLevel")
    pieces, merges = _converted(config, str.encode)
    characters = [piece for piece in config["vocab"] if len(piece) == 1]
    # Each known character is merged from its bytes before anything else. What is left over
    # is part of an unknown one.
    spelling = list(dict.fromkeys(merge for c in characters for merge in _spelling(c.encode())))
    pieces = dict.fromkeys([*_BYTES, *(a + b for a, b in spelling)], UNKNOWN) | pieces

    steps: list[Step] = []
    unknown = None
    if fallback := config.get("byte_fallback") and byte_ids(config["vocab"]):
        unknown = Unknown(0, True, fallback)
        _require_unmerged(config, {f"<0x{byte:02X}>" for byte in range(256)})
    elif (unknown_id := _unknown_id(config)) is not None:
        unknown = Unknown(unknown_id, bool(config.get("fuse_unk")))
    else:
        steps.append(Replace(build([Atom(others(characters)), "+"]), ""))
    ignores_merges = bool(config.get("ignore_merges"))
    return steps, Bpe(tuple(pieces.items()), (*spelling, *merges), False, ignores_merges, unknown)


def _spelling(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    return ((data[:size], data[size : size + 1]) for size in range(1, len(data)))


def byte_ids(ids: dict[str, int]) -> tuple[int, ...] | None:
    """The id that each byte falls back to. With no such entry at all, the option does nothing."""
    if not any(f"<0x{byte:02X}>" in ids for byte in range(256)):
        return None
    for byte in _IN_UTF8:
        if (name := f"<0x{byte:02X}>") not in ids and (byte >= 0x80 or chr(byte) not in ids):
            refuse(f"byte_fallback with no entry {name}")
    return tuple(ids.get(f"<0x{byte:02X}>", ids.get(chr(byte), 0)) for byte in range(256))


def _unknown_id(config: dict[str, Any]) -> int | None:
    if not (token := config.get("unk_token")):
        return None
    if token not in config["vocab"]:
        raise InputError(f"The unknown token {token!r} is not in the vocabulary. Add it.")
    _require_unmerged(config, {token})
    return config["vocab"][token]


def _require_unmerged(config: dict[str, Any], stand_ins: set[str]) -> None:
    for left, right in config["merges"]:
        if left in stand_ins or right in stand_ins:
            refuse(f"the merge {left!r} + {right!r}, of a token that stands for unknown text")
