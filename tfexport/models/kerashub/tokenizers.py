"""Tells whether a KerasHub tokenizer can be rebuilt, and reads it as a pipeline."""

from typing import Any

import keras
from keras_hub.src.utils.tensor_utils import preprocessing_function

from tfexport.errors import InputError, UnsupportedError
from tfexport.format.options import Match
from tfexport.models.kerashub.copies import plain_twin, resources_of, twin
from tfexport.models.kerashub.tokenizer_families import FAMILIES, NOT_REBUILT, is_a, special_tokens
from tfexport.tokenizer.pipeline import Pipeline, check_ids

__all__ = ["is_a", "plain_twin", "preprocessing_function", "resources_of", "special_tokens", "twin"]

_BEHAVIOUR = ("tokenize", "_tokenize", "detokenize", "_detokenize", "_bpe", "_transform_bytes")


def require_tensorflow_backend() -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise InputError(
            f"Keras is running on {backend}, and a SavedModel with text ops needs TensorFlow. "
            "Set KERAS_BACKEND=tensorflow before importing Keras. To move a model there, save it "
            "with `save_to_preset` and run `tfexport FOLDER OUT`."
        )


def family_of(tokenizer: Any) -> str | None:
    return next((family for family in FAMILIES if is_a(tokenizer, family)), None)


def obstacle(tokenizer: Any) -> str | None:
    """Why the tokenizer cannot be rebuilt from its vocabulary, if it cannot."""
    name, ancestors = type(tokenizer).__name__, type(tokenizer).__mro__
    if not (family := family_of(tokenizer)):
        reasons = (reason for kind, reason in NOT_REBUILT.items() if is_a(tokenizer, kind))
        return f"{name} {next(reasons, 'is not a BPE, WordPiece or SentencePiece tokenizer')}"
    known = next(cls for cls in reversed(ancestors) if cls.__name__ == f"{family}Tokenizer").__mro__
    for members in (vars(tokenizer), *(vars(cls) for cls in ancestors if cls not in known)):
        for member, value in members.items():
            overrides = member.startswith(_BEHAVIOUR) or member in ("call", "__call__")
            if overrides and callable(value):
                return f"{name} has its own `{member}`"
    return None


def pipeline_of(tokenizer: Any, match: Match) -> Pipeline:
    if reason := obstacle(tokenizer):
        raise UnsupportedError(
            f"{reason}, so tfexport does not rebuild it. Use --cache track (in Python, "
            "cache='track') to keep KerasHub's own graph."
        )
    if not any(getattr(tokenizer, name, None) for name in ("vocabulary", "proto")):
        name = type(tokenizer).__name__
        raise InputError(f"This {name} has no vocabulary yet. Load or set one first.")
    if is_a(tokenizer, "BytePair"):
        check_ids(tokenizer.vocabulary)
    return FAMILIES[family_of(tokenizer) or ""](tokenizer, match)


def padding_id(tokenizer: Any, pipeline: Pipeline) -> int:
    """What the tokenizer fills its `sequence_length` with, in the mode of `pipeline`."""
    pad_id = getattr(tokenizer, "pad_token_id", 0)
    if is_a(tokenizer, "SentencePiece"):
        return pipeline.sentence_piece_ids[pad_id]
    has_own = is_a(tokenizer, "CLIP") or not pipeline.has_keras_patterns
    return pad_id if has_own and is_a(tokenizer, "BytePair") else 0
