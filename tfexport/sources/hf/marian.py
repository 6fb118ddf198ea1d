"""Writes Marian's tokenizer, which is Python code over SentencePiece, as a pipeline.

Its SentencePiece model cuts a text into pieces, and a vocabulary of its own numbers them. That
vocabulary usually also has the pieces of the target language's model.
"""

import base64
from typing import Any

from tfexport.tokenizer import sentencepiece_proto as proto
from tfexport.tokenizer.pipeline import MARIAN, SENTENCE_PIECE, Pipeline
from tfexport.tokenizer.reading.refusal import refuse


def is_marian(tokenizer: Any) -> bool:
    return type(tokenizer).__name__ == "MarianTokenizer"


def source_pipeline(tokenizer: Any) -> Pipeline:
    """Returns the pipeline that gives the ids of a `MarianTokenizer`."""
    return _pipeline(tokenizer, tokenizer.spm_source, tokenizer.encoder)


def target_pipeline(tokenizer: Any) -> Pipeline | None:
    """Returns the pipeline that decodes translations, if they have a vocabulary of their own."""
    if not (is_marian(tokenizer) and tokenizer.separate_vocabs):
        return None
    return _pipeline(tokenizer, tokenizer.spm_target, tokenizer.target_encoder)


def _pipeline(tokenizer: Any, processor: Any, vocabulary: dict[str, int]) -> Pipeline:
    serialized = processor.serialized_model_proto()
    model = proto.ModelProto.FromString(serialized)
    trainer = model.trainer_spec
    if trainer.model_type != proto.UNIGRAM_MODEL or trainer.byte_fallback:
        refuse("a Marian tokenizer whose SentencePiece model is not a plain Unigram")
    if tokenizer.sp_model_kwargs:
        refuse("a Marian tokenizer with sp_model_kwargs")
    flags = ("single_word", "lstrip", "rstrip", "special")
    added = [
        {"id": id_, "content": token.content, "normalized": False}
        | {flag: getattr(token, flag) for flag in flags}
        for id_, token in tokenizer.added_tokens_decoder.items()
    ]
    # With separate vocabularies, a special token keeps its id from the source's.
    taken = {token["id"] for token in added}
    unknown_id = vocabulary[tokenizer.unk_token]
    end = tokenizer.eos_token
    text, closing = (
        {kind: {"id": x, "type_id": 0}} for kind, x in (("Sequence", "A"), ("SpecialToken", end))
    )
    return Pipeline.from_parts(
        {
            "type": SENTENCE_PIECE,
            "proto": base64.b64encode(serialized).decode(),
            "ids": [vocabulary.get(piece.piece, unknown_id) for piece in model.pieces],
            "vocab": {piece: id_ for piece, id_ in vocabulary.items() if id_ not in taken},
            "unk_id": unknown_id,
            "engine": "python",
            "add_bos": False,
            "add_eos": False,
        },
        added_tokens=added,
        pre_tokenizer={"type": MARIAN},
        post_processor={
            "type": "TemplateProcessing",
            "single": [text, closing],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}, closing],
            "special_tokens": {end: {"id": end, "ids": [tokenizer.eos_token_id], "tokens": [end]}},
        },
    )
