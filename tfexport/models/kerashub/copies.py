"""Copies KerasHub's objects, so that a change to the copy leaves the original alone."""

import copy
from typing import Any

import keras
import tensorflow as tf


def shallow_copy(layer: Any, **changes: Any) -> Any:
    """Returns a copy of a layer that shares its weights, with the attributes in `changes` set.

    Keras would track, and so share, an attribute that was set in the usual way.
    """
    clone = object.__new__(type(layer))
    vars(clone).update(vars(layer), **changes)
    return clone


def tokenizer_copy(tokenizer: Any, **changes: Any) -> Any:
    """Returns a copy of a tokenizer that has an empty cache, and shares the read-only tables.

    `from_config` cannot do this, since some configs leave out the special tokens.
    """
    containers = {
        name: copy.copy(value)
        for name, value in vars(tokenizer).items()
        if type(value) in (list, dict, set)
    }
    clone = shallow_copy(tokenizer, **(containers | changes))
    attributes = vars(clone)
    if "unsplittable_tokens" in changes and "_tokenizer" in attributes:
        # With this unset, KerasHub rebuilds it from the attributes on first use.
        attributes["_tokenizer"] = None
    if attributes.get("cache") is not None:
        attributes["cache"] = type(tokenizer.cache)()
        if tokens := list(clone.unsplittable_tokens or ()):
            clone.cache.insert(tokens, tokens)
    return clone


def unpadded_copy(tokenizer: Any, parse_special: bool = True) -> Any:
    """Returns a copy of a tokenizer that gives ids, neither padded nor truncated.

    Without `parse_special`, a KerasHub tokenizer takes a special token in a text for plain text.
    """
    if isinstance(tokenizer, keras.layers.TextVectorization):
        return shallow_copy(
            tokenizer,
            _lookup_layer=shallow_copy(tokenizer._lookup_layer, output_mode="int"),
            _output_mode="int",
            _output_sequence_length=None,
            _ragged=True,
        )
    changes: dict[str, Any] = {"sequence_length": None, "_dtype_policy": keras.DTypePolicy("int32")}
    if not parse_special:
        if hasattr(tokenizer, "unsplittable_tokens"):
            changes["unsplittable_tokens"] = []
        if hasattr(tokenizer, "special_tokens_in_strings"):
            changes["special_tokens_in_strings"] = False
    clone = tokenizer_copy(tokenizer, **changes)
    if tokenizer.compute_dtype != "int32":
        # tensorflow-text's kernels are built for one output type, so they must be built again.
        if hasattr(clone, "_fast_word_piece"):
            clone.set_vocabulary(tokenizer.vocabulary)
        elif hasattr(clone, "_sentence_piece"):
            clone.set_proto(tokenizer.proto)
    return clone


def resources_of(tokenizer: Any) -> list[Any]:
    """Returns the tables that the tokenizer's graph reads."""
    if isinstance(tokenizer, keras.layers.TextVectorization):
        return [tokenizer._lookup_layer.lookup_table]
    return [
        value
        for value in vars(tokenizer).values()
        if isinstance(value, tf.__internal__.tracking.Trackable)
        and not isinstance(value, list | dict | set)
    ]
