"""Tells whether a KerasHub tokenizer can be rebuilt, and reads it as a pipeline.

It also exports the other helpers for KerasHub's tokenizers, so that a caller needs one import.
"""

from typing import Any

import keras
from keras_hub.src.utils.tensor_utils import preprocessing_function as preprocessing_function

from tfexport.errors import InputError, UnsupportedError
from tfexport.format.options import Match
from tfexport.models.kerashub.copies import resources_of as resources_of
from tfexport.models.kerashub.copies import tokenizer_copy as tokenizer_copy
from tfexport.models.kerashub.copies import unpadded_copy as unpadded_copy
from tfexport.models.kerashub.tokenizer_kinds import FAMILIES, NOT_REBUILT
from tfexport.models.kerashub.tokenizer_kinds import is_tokenizer_kind as is_tokenizer_kind
from tfexport.models.kerashub.tokenizer_kinds import special_tokens as special_tokens
from tfexport.tokenizer.pipeline import Pipeline, check_ids

# A method whose name starts with one of these decides which ids or text a tokenizer gives.
_TOKENIZING_METHOD_PREFIXES = (
    "tokenize",
    "_tokenize",
    "detokenize",
    "_detokenize",
    "_bpe",
    "_transform_bytes",
)


def require_tensorflow_backend() -> None:
    """Refuses to go on if Keras runs on another backend than TensorFlow."""
    if (backend := keras.backend.backend()) != "tensorflow":
        raise InputError(
            f"Keras is running on {backend}, and a SavedModel with text ops needs TensorFlow.",
            "Set KERAS_BACKEND=tensorflow before importing Keras. To move a model there, save it "
            "with `save_to_preset` and run `tfexport FOLDER OUT`.",
        )


def family_of(tokenizer: Any) -> str | None:
    """Returns the tokenizer's key in `FAMILIES`, or None if it has none."""
    return next((family for family in FAMILIES if is_tokenizer_kind(tokenizer, family)), None)


def why_not_rebuilt(tokenizer: Any) -> str | None:
    """Returns why the tokenizer cannot be rebuilt from its vocabulary, or None if it can."""
    name = type(tokenizer).__name__
    family = family_of(tokenizer)
    if not family:
        for kind, reason in NOT_REBUILT.items():
            if is_tokenizer_kind(tokenizer, kind):
                return f"{name} {reason}"
        return f"{name} is not a BPE, WordPiece or SentencePiece tokenizer"
    if method := _overridden_method(tokenizer, family):
        return f"{name} has its own `{method}`"
    return None


def _overridden_method(tokenizer: Any, family: str) -> str | None:
    """Returns a tokenizing method that the instance or a subclass of the family's class defines."""
    ancestors = type(tokenizer).__mro__
    family_class = next(cls for cls in reversed(ancestors) if cls.__name__ == f"{family}Tokenizer")
    added_classes = [cls for cls in ancestors if cls not in family_class.__mro__]
    for owner in (tokenizer, *added_classes):
        for name, value in vars(owner).items():
            tokenizes = name.startswith(_TOKENIZING_METHOD_PREFIXES) or name in ("call", "__call__")
            if tokenizes and callable(value):
                return name
    return None


def pipeline_of(tokenizer: Any, match: Match) -> Pipeline:
    """Returns the pipeline that gives the tokenizer's ids in the mode `match`, or refuses it."""
    if reason := why_not_rebuilt(tokenizer):
        raise UnsupportedError(
            f"{reason}, so tfexport does not rebuild it.",
            "Use --cache track (in Python, cache='track') to keep KerasHub's own graph.",
        )
    if not any(getattr(tokenizer, name, None) for name in ("vocabulary", "proto")):
        name = type(tokenizer).__name__
        raise InputError(f"This {name} has no vocabulary yet.", "Load or set one first.")
    if is_tokenizer_kind(tokenizer, "BytePair"):
        check_ids(tokenizer.vocabulary)
    family = family_of(tokenizer)
    assert family
    return FAMILIES[family](tokenizer, match)


def padding_id(tokenizer: Any, pipeline: Pipeline) -> int:
    """Returns the id with which the tokenizer pads to `sequence_length`, in `pipeline`'s mode."""
    pad_id = getattr(tokenizer, "pad_token_id", 0)
    if is_tokenizer_kind(tokenizer, "SentencePiece"):
        return pipeline.sentence_piece_ids[pad_id]
    # WordPiece pads with 0. So does KerasHub's graph for BPE, except in CLIP.
    uses_pad_token = is_tokenizer_kind(tokenizer, "CLIP") or not pipeline.has_keras_patterns
    return pad_id if uses_pad_token and is_tokenizer_kind(tokenizer, "BytePair") else 0
