"""Finds what each id of a pipeline decodes to. This module imports no TensorFlow."""

import re
from collections.abc import Callable
from functools import lru_cache

import sentencepiece
from tokenizers import Tokenizer

from tfexport.tokenizer.alphabet import unspell
from tfexport.tokenizer.description import Entry
from tfexport.tokenizer.pipeline import SENTENCE_PIECE, Pipeline, flatten_sequence
from tfexport.tokenizer.reading.refusal import refuse

# These decoders treat each token on its own, though they may treat a text's first differently.
_DECODERS = ("Metaspace", "WordPiece", "ByteFallback", "Fuse", "Replace", "Strip")
# Byte fallback writes the piece for a byte in this way.
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_ASCII_END = 0x80


@lru_cache(maxsize=2)
def read_entries(pipeline: Pipeline) -> dict[int, Entry]:
    """Returns the entry of each id, and refuses a decoder whose output they cannot describe."""
    if pipeline.is_byte_level:
        return _byte_level(pipeline)
    if pipeline.is_marian:
        return _marian(pipeline)
    if pipeline.config["model"]["type"] == SENTENCE_PIECE:
        return _sentence_piece(pipeline)
    parts = list(flatten_sequence(pipeline.config["decoder"], "decoders"))
    for part in parts:
        if part["type"] not in _DECODERS or part.get("stop"):
            refuse(f"the {part['type']} decoder")
    decode = decoder_of(pipeline)
    has_byte_fallback = any(part["type"] == "ByteFallback" for part in parts)
    return _by_decoding(pipeline, decode, has_byte_fallback, "▁a")


def decoder_of(pipeline: Pipeline) -> Callable[[list[str]], str]:
    """Returns the pipeline's `decoder` as a function from pieces to text."""
    model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    bare = Pipeline.from_config({"model": model, "decoder": pipeline.config["decoder"]})
    decoder = Tokenizer.from_str(bare.text).decoder
    return decoder.decode if decoder else " ".join


def _byte_level(pipeline: Pipeline) -> dict[int, Entry]:
    added = {token["content"] for token in pipeline.config["added_tokens"]}
    suffix = pipeline.config["model"].get("end_of_word_suffix") or ""
    entries = {}
    for piece, id_ in pipeline.ids.items():
        if piece in added:
            data = piece.encode()
        else:
            stem = piece.removesuffix(suffix)
            data = unspell(stem) or stem.encode()
            if stem != piece:
                data += b" "
        entries[id_] = Entry(piece, data, data)
    return entries


def _marian(pipeline: Pipeline) -> dict[int, Entry]:
    """Marian joins any pieces of either language, and strips the text."""
    model = sentencepiece.SentencePieceProcessor(model_proto=pipeline.proto)
    entries = {}
    for piece, id_ in pipeline.ids.items():
        is_silent = (
            model.is_control(model.piece_to_id(piece)) and piece not in pipeline.special_tokens
        )
        text = "" if is_silent else piece.replace("▁", " ")
        entries[id_] = Entry(piece, text.encode(), text.lstrip().encode(), not text.strip())
    return entries


def _sentence_piece(pipeline: Pipeline) -> dict[int, Entry]:
    model = sentencepiece.SentencePieceProcessor(model_proto=pipeline.proto)
    ids = {model.id_to_piece(id_): id_ for id_ in range(len(model))}
    # Any entry that starts a word shows whether its space is dropped.
    word = next((piece for piece in ids if re.fullmatch(r"▁\w+", piece)), model.id_to_piece(0))

    def decode(pieces: list[str]) -> str:
        return model.decode([ids[piece] for piece in pieces if piece in ids])

    return _by_decoding(pipeline, decode, model.is_byte(model.piece_to_id("<0x80>")), word)


def _by_decoding(
    pipeline: Pipeline, decode: Callable[[list[str]], str], has_byte_fallback: bool, word: str
) -> dict[int, Entry]:
    """Returns the entries, by decoding each piece alone and after the piece `word`."""
    alone = decode([word])
    entries = {}
    for piece, id_ in pipeline.ids.items():
        byte_match = _BYTE_PIECE.fullmatch(piece) if has_byte_fallback else None
        if byte_match and int(byte_match[1], 16) >= _ASCII_END:
            # Such a byte is not UTF-8 on its own, so the decoder would replace it.
            data = bytes.fromhex(byte_match[1])
            entries[id_] = Entry(piece, data, data)
        else:
            opening = decode([piece])
            later = decode([word, piece])[len(alone) :]
            stays_open = not opening and decode([piece, word]) == alone
            entries[id_] = Entry(piece, later.encode(), opening.encode(), stays_open)
    return entries
