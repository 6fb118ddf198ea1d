"""Builds all the inputs of a KerasHub model from token ids."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfexport.errors import UnsupportedError

# The names under which KerasHub's backbones give the states of the text.
_HIDDEN = ("sequence_output", "encoder_sequence_output")
_TOKEN_FLAGS = ("vision_mask", "audio_mask")


def inputs_for(
    model: Any, given: Mapping[str, tf.Tensor], dummies: Mapping[str, Any]
) -> dict[str, tf.Tensor]:
    """`given` has `token_ids`, `padding_mask` and `segment_ids`, and may have `decoder_ids`.

    `dummies` is one row of what the preprocessor puts in the place of images and sound.
    """
    ids = given["token_ids"]
    rows, decoded = tf.shape(ids)[0], given.get("decoder_ids", tf.zeros_like(ids[:, :1]))
    known = {**given, **{f"encoder_{name}": value for name, value in given.items()}}
    # A decoder is causal, so no token sees the padding after it.
    known |= {"decoder_token_ids": decoded, "decoder_padding_mask": tf.ones_like(decoded)}
    known |= dict.fromkeys(_TOKEN_FLAGS, tf.zeros_like(ids))
    known["position_ids"] = tf.zeros_like(ids) + tf.range(tf.shape(ids)[1])

    def value(name: str, spec: Any) -> tf.Tensor:
        if name in known:
            return tf.cast(known[name], spec.dtype)
        if name in dummies:
            return tf.repeat(tf.cast(dummies[name], spec.dtype)[None], rows, 0)
        return tf.zeros([rows, *(size or 0 for size in spec.shape[1:])], spec.dtype)

    return {name: value(name, spec) for name, spec in input_specs(model).items()}


def input_specs(model: Any) -> dict[str, Any]:
    """A subclass with no functional graph of its own takes what its backbone takes."""
    # Gemma 3n declares a list, and is called with this.
    specs = getattr(model, "_model_inputs_dict", None) or getattr(model, "input", None)
    if specs is None and hasattr(model, "backbone"):
        return input_specs(model.backbone)
    if not (isinstance(specs, dict) and {"token_ids", "encoder_token_ids"} & specs.keys()):
        raise UnsupportedError(
            f"This {type(model).__name__} takes no token_ids, so tfexport cannot tell how it reads "
            "a text. Export a keras.Model that calls it, or use --tokenizer-only."
        )
    return specs


def hidden_of(outputs: Any) -> tf.Tensor:
    """From what a backbone gives."""
    return (
        next(outputs[k] for k in _HIDDEN if k in outputs) if isinstance(outputs, dict) else outputs
    )
