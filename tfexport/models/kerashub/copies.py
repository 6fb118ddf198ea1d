"""Copies of KerasHub's objects that leave the original alone."""

import copy
from typing import Any

import keras
import tensorflow as tf


def shallow_copy(layer: Any, **changes: Any) -> Any:
    """It shares the weights. Keras would track, and so share, an attribute set in the usual way."""
    clone = object.__new__(type(layer))
    vars(clone).update(vars(layer), **changes)
    return clone


def twin(tokenizer: Any, **changes: Any) -> Any:
    """A copy with an empty cache, sharing the read-only tables.

    `from_config` cannot do this: some configs leave out the special tokens.
    """
    held = {k: copy.copy(v) for k, v in vars(tokenizer).items() if type(v) in (list, dict, set)}
    state = vars(clone := shallow_copy(tokenizer, **held | changes))
    if "unsplittable_tokens" in changes and "_tokenizer" in state:
        # With this unset, KerasHub rebuilds it from the attributes on first use.
        state["_tokenizer"] = None
    if state.get("cache") is not None:
        state["cache"] = type(tokenizer.cache)()
        if tokens := list(clone.unsplittable_tokens or ()):
            clone.cache.insert(tokens, tokens)
    return clone


def plain_twin(tokenizer: Any, parse_special: bool = True) -> Any:
    """A copy that gives ids, neither padded nor cut."""
    if isinstance(tokenizer, keras.layers.TextVectorization):
        lookup = shallow_copy(tokenizer._lookup_layer, output_mode="int")
        plain = {"_output_mode": "int", "_output_sequence_length": None, "_ragged": True}
        return shallow_copy(tokenizer, _lookup_layer=lookup, **plain)
    changes: dict[str, Any] = {"sequence_length": None, "_dtype_policy": keras.DTypePolicy("int32")}
    if not parse_special:
        unregistered = {"unsplittable_tokens": [], "special_tokens_in_strings": False}
        changes |= {name: value for name, value in unregistered.items() if hasattr(tokenizer, name)}
    clone = twin(tokenizer, **changes)
    # These kernels are built for one output type.
    if tokenizer.compute_dtype != "int32" and hasattr(clone, "_fast_word_piece"):
        clone.set_vocabulary(tokenizer.vocabulary)
    elif tokenizer.compute_dtype != "int32" and hasattr(clone, "_sentence_piece"):
        clone.set_proto(tokenizer.proto)
    return clone


def resources_of(tokenizer: Any) -> list[Any]:
    """The tables that the tokenizer's graph reads."""
    if isinstance(tokenizer, keras.layers.TextVectorization):
        return [tokenizer._lookup_layer.lookup_table]
    trackable = tf.__internal__.tracking.Trackable
    values = vars(tokenizer).values()
    return [v for v in values if isinstance(v, trackable) and not isinstance(v, list | dict | set)]
