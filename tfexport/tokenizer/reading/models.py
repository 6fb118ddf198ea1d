"""Reads the `model` of a pipeline, with the steps that belong to it."""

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
from tfexport.tokenizer.reading.bpe import byte_fallback_ids, read_bpe
from tfexport.tokenizer.reading.refusal import refuse

# In a Unigram model, an unknown character scores this much below the lowest piece.
_UNKNOWN_PENALTY = 10
# `sentencepiece` scores a user-defined piece this much for each byte after its first.
_USER_PIECE_SCORE_PER_BYTE = 0.1
# `sentencepiece` sets a running score back to 0 once its size passes this.
_SCORE_RESET = 100_000
# This bounds the pieces times the length of the longest, which is the size of a table in the graph.
_MAX_UNIGRAM_CELLS = 2**26
# WordPiece's `max_input_chars_per_word` must be below this.
_WORD_LIMIT_BOUND = 2**28
_MAX_WORD_PIECE_BYTES = 256


def read_model(pipeline: Pipeline) -> tuple[list[Step], Model]:
    """Returns the steps that must run just before the model, and the model."""
    kind = pipeline.config["model"]["type"]
    if kind == "BPE":
        return read_bpe(pipeline)
    if kind == SENTENCE_PIECE:
        return _sentence_piece(pipeline)
    if kind not in ("WordPiece", "Unigram"):
        refuse(f"a {kind} model")
    if pipeline.is_byte_level:
        refuse(f"ByteLevel before a {kind} model")
    if kind == "WordPiece":
        return [], _word_piece(pipeline)
    return [], _unigram(pipeline)


def _word_piece(pipeline: Pipeline) -> WordPiece:
    config = pipeline.config["model"]
    unknown = config["unk_token"]
    limit = config["max_input_chars_per_word"]
    if unknown not in config["vocab"]:
        raise InputError(f"The unknown token {unknown!r} is not in the vocabulary. Add it.")
    prefix = config["continuing_subword_prefix"]
    if not prefix or not 0 < limit < _WORD_LIMIT_BOUND:
        refuse(f"a WordPiece model with no continuing_subword_prefix, or the word limit {limit}")
    for piece in config["vocab"]:
        if "\0" in piece or len(piece.encode()) > _MAX_WORD_PIECE_BYTES:
            refuse(
                f"the WordPiece entry {piece[:40]!r}, which holds NUL or passes "
                f"{_MAX_WORD_PIECE_BYTES} bytes"
            )
    pieces = tuple((piece, id_) for piece, id_ in config["vocab"].items() if piece)
    counts_bytes = pipeline.pre_tokenizer_type == KERAS_WORD_PIECE
    return WordPiece(pieces, prefix, unknown, limit, "BYTE" if counts_bytes else "UTF8_CHAR")


def _unigram(pipeline: Pipeline) -> Unigram:
    # These are the scores as `tokenizers` parsed them, which may be one bit away from the file's.
    config = json.loads(pipeline.tokenizer().to_str())["model"]
    unknown_id = config["unk_id"]
    if unknown_id is None:
        refuse("a Unigram model with no unknown token")
    ids = {text: id_ for id_, (text, _) in enumerate(config["vocab"]) if text}
    scores = dict(config["vocab"])
    pieces = tuple(
        (text, UNKNOWN if id_ == unknown_id else id_, scores[text]) for text, id_ in ids.items()
    )
    fallback_ids = byte_fallback_ids(ids) if config["byte_fallback"] else None
    unknown_text, _ = config["vocab"][unknown_id]
    unknown = Unknown(unknown_id, True, fallback_ids, unknown_text)
    lowest = min(score for _, score in config["vocab"])
    unigram = Unigram(pieces, lowest - _UNKNOWN_PENALTY, unknown, "float64")
    _require_small_table(unigram)
    return unigram


def _sentence_piece(pipeline: Pipeline) -> tuple[list[Step], Model]:
    model = proto.ModelProto.FromString(pipeline.proto)
    ids = pipeline.sentence_piece_ids
    is_unigram = model.trainer_spec.model_type == proto.UNIGRAM_MODEL
    if not is_unigram or pipeline.config["model"]["engine"] == "graph":
        return [], SentencePiece(pipeline.proto, tuple(ids))

    # The pieces are scored as `sentencepiece` scores them. The kernel is an older version of it,
    # which breaks ties otherwise.
    pieces = []
    for piece, id_ in zip(model.pieces, ids, strict=True):
        if piece.type == proto.NORMAL_PIECE:
            pieces.append((piece.piece, id_, piece.score))
        elif piece.type == proto.USER_PIECE:
            score = _USER_PIECE_SCORE_PER_BYTE * (len(piece.piece.encode()) - 1)
            pieces.append((piece.piece, id_, score))
    kinds = [piece.type for piece in model.pieces]
    id_of_text = {piece.piece: id_ for piece, id_ in zip(model.pieces, ids, strict=True)}
    fallback_ids = byte_fallback_ids(id_of_text) if model.trainer_spec.byte_fallback else None
    unknown = Unknown(ids[kinds.index(proto.UNKNOWN_PIECE)], True, fallback_ids)
    if pipeline.is_marian:
        # A run of unknown characters has none that is a piece of the model.
        known = {text for text, _, _ in pieces if len(text) == 1}
        spelled = [(text, id_) for text, id_ in pipeline.ids.items() if known.isdisjoint(text)]
        unknown = Unknown(pipeline.config["model"]["unk_id"], True, spelled=tuple(spelled))
    lowest = min(piece.score for piece in model.pieces if piece.type == proto.NORMAL_PIECE)
    unknown_score = float(np.float32(lowest) - np.float32(_UNKNOWN_PENALTY))
    unigram = Unigram(tuple(pieces), unknown_score, unknown, "float32", reset_at=_SCORE_RESET)
    _require_small_table(unigram)
    return [SentencePieceNormalize(pipeline.proto, pipeline.is_marian)], unigram


def _require_small_table(model: Unigram) -> None:
    longest = max((text for text, _, _ in model.pieces), key=len)
    if len(longest) * len(model.pieces) > _MAX_UNIGRAM_CELLS:
        refuse(f"a Unigram entry of {len(longest)} characters, {longest[:20]!r}…")
