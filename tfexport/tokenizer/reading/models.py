"""The `model` of a pipeline, with the steps that belong to it."""

import json

import numpy as np

from tfexport.errors import InputError
from tfexport.tokenizer import sentencepiece_proto as proto
from tfexport.tokenizer.description import (
    UNKNOWN,
    Model,
    SentencePiece,
    SentencePieceNormalize,
    Step,
    Unigram,
    Unknown,
    WordPiece,
)
from tfexport.tokenizer.pipeline import KERAS_WORD_PIECE, SENTENCE_PIECE, Pipeline
from tfexport.tokenizer.reading.bpe import byte_ids, read_bpe
from tfexport.tokenizer.reading.refusal import refuse

_UNKNOWN_PENALTY = 10
# Pieces times the length of the longest, which is the size of a table in the graph.
_MOST_UNIGRAM_CELLS = 2**26


def read_model(pipeline: Pipeline) -> tuple[list[Step], Model]:
    kind = pipeline.config["model"]["type"]
    if kind == "BPE":
        return read_bpe(pipeline)
    if kind == SENTENCE_PIECE:
        return _sentence_piece(pipeline)
    if kind not in ("WordPiece", "Unigram"):
        refuse(f"a {kind} model")
    if pipeline.is_byte_level:
        refuse(f"ByteLevel before a {kind} model")
    return [], _word_piece(pipeline) if kind == "WordPiece" else _unigram(pipeline)


def _word_piece(pipeline: Pipeline) -> WordPiece:
    config = pipeline.config["model"]
    unknown, limit = config["unk_token"], config["max_input_chars_per_word"]
    if unknown not in config["vocab"]:
        raise InputError(f"The unknown token {unknown!r} is not in the vocabulary. Add it.")
    if not config["continuing_subword_prefix"] or not 0 < limit < 2**28:
        refuse(f"a WordPiece model with no continuing_subword_prefix, or the word limit {limit}")
    for piece in config["vocab"]:
        if "\0" in piece or len(piece.encode()) > 256:
            refuse(f"the WordPiece entry {piece[:40]!r}, which holds NUL or passes 256 bytes")
    pieces = tuple((piece, id_) for piece, id_ in config["vocab"].items() if piece)
    in_bytes = pipeline.pre_tokenizer_type == KERAS_WORD_PIECE
    prefix = config["continuing_subword_prefix"]
    return WordPiece(pieces, prefix, unknown, limit, "BYTE" if in_bytes else "UTF8_CHAR")


def _unigram(pipeline: Pipeline) -> Unigram:
    # The scores as `tokenizers` parsed them, which may be a bit away from what the file says.
    config = json.loads(pipeline.tokenizer().to_str())["model"]
    if (unknown_id := config["unk_id"]) is None:
        refuse("a Unigram model with no unknown token")
    found = {text: (id_, score) for id_, (text, score) in enumerate(config["vocab"]) if text}
    pieces = [(t, UNKNOWN if id_ == unknown_id else id_, s) for t, (id_, s) in found.items()]
    ids = {text: id_ for text, (id_, _) in found.items()}
    fallback = byte_ids(ids) if config["byte_fallback"] else None
    unknown = Unknown(unknown_id, True, fallback, config["vocab"][unknown_id][0])
    lowest = min(score for _, score in config["vocab"])
    return _checked(Unigram(tuple(pieces), lowest - _UNKNOWN_PENALTY, unknown, "float64"))


def _sentence_piece(pipeline: Pipeline) -> tuple[list[Step], Model]:
    model, ids = proto.ModelProto.FromString(pipeline.proto), pipeline.sentence_piece_ids
    is_unigram = model.trainer_spec.model_type == proto.UNIGRAM_MODEL
    if not is_unigram or pipeline.config["model"]["engine"] == "graph":
        return [], SentencePiece(pipeline.proto, tuple(ids))

    # As `sentencepiece` scores them. The kernel is an older version, which breaks ties otherwise.
    pieces = []
    for piece, id_ in zip(model.pieces, ids, strict=True):
        if piece.type == proto.NORMAL_PIECE:
            pieces.append((piece.piece, id_, piece.score))
        elif piece.type == proto.USER_PIECE:
            pieces.append((piece.piece, id_, 0.1 * (len(piece.piece.encode()) - 1)))
    kinds = [piece.type for piece in model.pieces]
    by_text = {piece.piece: id_ for piece, id_ in zip(model.pieces, ids, strict=True)}
    fallback = byte_ids(by_text) if model.trainer_spec.byte_fallback else None
    unknown = Unknown(ids[kinds.index(proto.UNKNOWN_PIECE)], True, fallback)
    lowest = min(piece.score for piece in model.pieces if piece.type == proto.NORMAL_PIECE)
    unknown_score = float(np.float32(lowest) - np.float32(_UNKNOWN_PENALTY))
    unigram = Unigram(tuple(pieces), unknown_score, unknown, "float32", reset_at=100_000)
    return [SentencePieceNormalize(pipeline.proto)], _checked(unigram)


def _checked(model: Unigram) -> Unigram:
    longest = max((text for text, _, _ in model.pieces), key=len)
    if len(longest) * len(model.pieces) > _MOST_UNIGRAM_CELLS:
        refuse(f"a Unigram entry of {len(longest)} characters, {longest[:20]!r}…")
    return model
