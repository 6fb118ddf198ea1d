"""Reads KerasHub tokenizers, and makes copies of them that leave the original alone."""

import copy
from typing import Any

import keras
import keras_hub
import tensorflow as tf
from keras_hub.src.utils.tensor_utils import preprocessing_function

from tfexport.errors import InputError, UnsupportedError
from tfexport.options import Match
from tfexport.tokenizer.pipeline import Pipeline, byte_level_step, keras_patterns_step

__all__ = ["preprocessing_function"]

BytePairTokenizer = keras_hub.tokenizers.BytePairTokenizer

# Classes whose publisher splits with GPT-2's own pattern.
_GPT2_PATTERN = ("GPT2Tokenizer",)
_BEHAVIOUR = ("tokenize", "_tokenize", "detokenize", "_detokenize", "_bpe", "_transform_bytes")


def require_tensorflow_backend() -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise InputError(
            f"Keras is running on {backend}, and a SavedModel with text ops needs TensorFlow. "
            "Set KERAS_BACKEND=tensorflow before importing Keras. To move a model there, save it "
            "with `save_to_preset` and run `tfexport FOLDER OUT`."
        )


def obstacle(tokenizer: Any) -> str | None:
    """Why the tokenizer cannot be rebuilt from its vocabulary and merges, if it cannot."""
    name = type(tokenizer).__name__
    if not isinstance(tokenizer, BytePairTokenizer):
        return f"{name} is not a BytePairTokenizer"
    owners = [vars(cls) for cls in type(tokenizer).__mro__ if cls not in BytePairTokenizer.__mro__]
    for members in (vars(tokenizer), *owners):
        for member, value in members.items():
            overrides = member.startswith(_BEHAVIOUR) or member in ("call", "__call__")
            if overrides and callable(value):
                return f"{name} has its own `{member}`"
    return None


def has_python_path(tokenizer: Any) -> bool:
    """Whether a direct call runs Hugging Face `tokenizers` rather than KerasHub's graph."""
    return hasattr(tokenizer, "_tokenize_tokenizers") and tokenizer._allow_python_workflow


def knows_original(tokenizer: Any) -> bool:
    return any(cls.__name__ in _GPT2_PATTERN for cls in type(tokenizer).__mro__)


def pipeline_of(tokenizer: Any, match: Match) -> Pipeline:
    name = type(tokenizer).__name__
    if reason := obstacle(tokenizer):
        raise UnsupportedError(
            f"{reason}, so tfexport cannot rebuild it. Use --cache track (in Python, "
            "cache='track') to keep KerasHub's own graph."
        )
    if tokenizer.vocabulary is None:
        raise InputError(f"This {name} has no vocabulary yet. Load or set one first.")
    if match == "preset" and has_python_path(tokenizer):
        held = tokenizer._tokenizer
        if held is None:
            (rebuilt := twin(tokenizer))._maybe_initialized_tokenizers()
            held = rebuilt._tokenizer
        return Pipeline.from_json(held.to_str(), name)

    merges = [str(rule).split(" ") for rule in tokenizer.merges if "#version:" not in rule]
    merges = [pair for pair in merges if len(pair) == 2]
    if match != "original":
        step = keras_patterns_step(tokenizer.add_prefix_space)
    elif knows_original(tokenizer):
        step = byte_level_step(tokenizer.add_prefix_space)
    else:
        raise UnsupportedError(
            f"The publisher's rules for this {name} are not known. Export from its Hugging Face "
            "name, which brings a tokenizer.json, or use --match preset or --match tf-data."
        )
    return Pipeline.byte_level(tokenizer.vocabulary, merges, special_tokens(tokenizer), step)


def special_tokens(tokenizer: Any) -> list[str]:
    return list(getattr(tokenizer, "unsplittable_tokens", None) or ())


def twin(tokenizer: Any, **changes: Any) -> Any:
    """A copy with an empty cache, sharing the read-only tables.

    `from_config` cannot do this: some configs leave out the special tokens.
    """
    clone = object.__new__(type(tokenizer))
    state = vars(clone)
    for name, value in vars(tokenizer).items():
        state[name] = copy.copy(value) if type(value) in (list, dict, set) else value
    state.update(changes)
    if "unsplittable_tokens" in changes and "_tokenizer" in state:
        # With this unset, KerasHub rebuilds it from the attributes on first use.
        state["_tokenizer"] = None
    if state.get("cache") is not None:
        state["cache"] = type(tokenizer.cache)()
        if tokens := special_tokens(clone):
            clone.cache.insert(tokens, tokens)
    return clone


def plain_twin(tokenizer: Any, parse_special: bool = True) -> Any:
    """A copy that gives int32 ids, neither padded nor cut."""
    changes = {"sequence_length": None, "_dtype_policy": keras.DTypePolicy("int32")}
    return twin(tokenizer, **changes, **({} if parse_special else {"unsplittable_tokens": []}))


def resources_of(tokenizer: Any) -> list[Any]:
    """The tables that the tokenizer's graph reads."""
    trackable = tf.__internal__.tracking.Trackable
    values = vars(tokenizer).values()
    return [v for v in values if isinstance(v, trackable) and not isinstance(v, list | dict | set)]
