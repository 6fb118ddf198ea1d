"""Reads a BPE `model` into one over bytes, whether its symbols are bytes or characters."""

from collections.abc import Callable, Iterator
from typing import Any

from tfexport.errors import InputError
from tfexport.tokenizer.alphabet import unspell
from tfexport.tokenizer.description import UNKNOWN, WORD_END, Bpe, DropBytes, Replace, Step, Unknown
from tfexport.tokenizer.pipeline import Pipeline
from tfexport.tokenizer.reading.character_classes import complement_of
from tfexport.tokenizer.reading.patterns import Atom, build_pattern
from tfexport.tokenizer.reading.refusal import refuse

# KerasHub's graph gives this id to a byte with no entry.
MISSING_ID = -1
_BYTES = [bytes([byte]) for byte in range(256)]
_NEVER_IN_UTF8 = frozenset([0xC0, 0xC1, *range(0xF5, 0x100)])
_IN_UTF8 = [byte for byte in range(256) if byte not in _NEVER_IN_UTF8]
# These are the entries that `byte_fallback` looks for, by byte.
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_FIRST_NON_ASCII = 0x80

Merges = list[tuple[bytes, bytes]]


def read_bpe(pipeline: Pipeline) -> tuple[list[Step], Bpe]:
    """Returns the steps that drop what the model would skip, and the model."""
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
    if pipeline.is_byte_level:
        steps, model = _read_byte_level(pipeline)
    else:
        steps, model = _read_character_level(config)
    if model.ignores_merges and (steps or model.marks_word_end):
        refuse("ignore_merges, with a word suffix or symbols that are not in the vocabulary")
    return steps, model


def _in_bytes(
    config: dict[str, Any], to_bytes: Callable[[str], bytes | None]
) -> tuple[dict[bytes, int], Merges]:
    """Returns the vocabulary and merges in bytes, less the pieces for which `to_bytes` has none."""
    bytes_of = {piece: data for piece in config["vocab"] if (data := to_bytes(piece))}
    merges = []
    for left, right in config["merges"]:
        if left in bytes_of and right in bytes_of:
            if bytes_of.get(left + right) != bytes_of[left] + bytes_of[right]:
                refuse(f"the merge {left!r} + {right!r}, which spells out its word suffix")
            merges.append((bytes_of[left], bytes_of[right]))
    return {data: config["vocab"][piece] for piece, data in bytes_of.items()}, merges


def _read_byte_level(pipeline: Pipeline) -> tuple[list[Step], Bpe]:
    config = pipeline.config["model"]
    suffix = config.get("end_of_word_suffix") or ""

    def to_bytes(piece: str) -> bytes | None:
        stem = piece.removesuffix(suffix)
        data = unspell(stem)
        if not data or not _NEVER_IN_UTF8.isdisjoint(data):
            return None
        return data if stem == piece else data + WORD_END

    pieces, merges = _in_bytes(config, to_bytes)
    # The last byte of a word and its suffix start out as one symbol.
    suffix_merges = [(_BYTES[byte], WORD_END) for byte in _IN_UTF8] if suffix else []
    symbols = [_BYTES[byte] for byte in _IN_UTF8]
    symbols += [left + right for left, right in suffix_merges]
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
    return steps, Bpe(
        tuple(pieces.items()), (*suffix_merges, *merges), bool(suffix), ignores_merges
    )


def _read_character_level(config: dict[str, Any]) -> tuple[list[Step], Bpe]:
    if suffix := config.get("end_of_word_suffix"):
        refuse(f"the word suffix {suffix!r} without ByteLevel")
    pieces, merges = _in_bytes(config, str.encode)
    characters = [piece for piece in config["vocab"] if len(piece) == 1]
    # Each known character is merged from its bytes before anything else. What is left over
    # is part of an unknown one.
    byte_merges: Merges = []
    for character in characters:
        byte_merges += _merges_that_spell(character.encode())
    byte_merges = list(dict.fromkeys(byte_merges))
    partial_characters = [*_BYTES, *(left + right for left, right in byte_merges)]
    pieces = dict.fromkeys(partial_characters, UNKNOWN) | pieces

    steps: list[Step] = []
    unknown = None
    fallback_ids = byte_fallback_ids(config["vocab"]) if config.get("byte_fallback") else None
    if fallback_ids:
        unknown = Unknown(0, True, fallback_ids)
        _require_unmerged(config, set(_BYTE_TOKENS))
    elif (unknown_id := _unknown_id(config)) is not None:
        unknown = Unknown(unknown_id, bool(config.get("fuse_unk")))
    else:
        steps.append(Replace(build_pattern([Atom(complement_of(characters)), "+"]), ""))
    ignores_merges = bool(config.get("ignore_merges"))
    all_merges = (*byte_merges, *merges)
    return steps, Bpe(tuple(pieces.items()), all_merges, False, ignores_merges, unknown)


def _merges_that_spell(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields the merges that build `data` up from the left, a byte at a time."""
    return ((data[:size], data[size : size + 1]) for size in range(1, len(data)))


def byte_fallback_ids(ids: dict[str, int]) -> tuple[int, ...] | None:
    """Returns the id that each of the 256 bytes falls back to.

    Returns None if the vocabulary has no such entry at all, since the option then does nothing.
    """
    if not any(token in ids for token in _BYTE_TOKENS):
        return None
    for byte in _IN_UTF8:
        is_known_character = byte < _FIRST_NON_ASCII and chr(byte) in ids
        if _BYTE_TOKENS[byte] not in ids and not is_known_character:
            refuse(f"byte_fallback with no entry {_BYTE_TOKENS[byte]}")
    return tuple(ids.get(token, ids.get(chr(byte), 0)) for byte, token in enumerate(_BYTE_TOKENS))


def _unknown_id(config: dict[str, Any]) -> int | None:
    token = config.get("unk_token")
    if not token:
        return None
    if token not in config["vocab"]:
        raise InputError(f"The unknown token {token!r} is not in the vocabulary. Add it.")
    _require_unmerged(config, {token})
    return config["vocab"][token]


def _require_unmerged(config: dict[str, Any], unknown_tokens: set[str]) -> None:
    """Refuses a model in which a token that stands for unknown text is part of a merge."""
    for left, right in config["merges"]:
        if left in unknown_tokens or right in unknown_tokens:
            refuse(f"the merge {left!r} + {right!r}, of a token that stands for unknown text")
