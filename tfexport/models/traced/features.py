"""Builds all the inputs of a KerasHub model from token ids."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfexport.errors import UnsupportedError

# The names under which KerasHub's backbones give the states of the text.
_HIDDEN_NAMES = ("sequence_output", "encoder_sequence_output")
# The inputs that mark which tokens stand for an image or a sound. In a text, none does.
_MEDIA_MASKS = ("vision_mask", "audio_mask")


def inputs_for(
    model: Any, features: Mapping[str, tf.Tensor], dummies: Mapping[str, Any]
) -> dict[str, tf.Tensor]:
    """Returns every input that `model` declares, each `[rows, ...]`.

    `features` has `token_ids`, `padding_mask` and `segment_ids`, each `[rows, tokens]`, and may
    have `decoder_ids`, `[rows, decoder tokens]`. `dummies` is one row of what the preprocessor puts
    in the place of images and sound.
    """
    ids = features["token_ids"]
    rows = tf.shape(ids)[0]
    decoder_ids = features.get("decoder_ids", tf.zeros_like(ids[:, :1]))
    text_inputs = {**features, **{f"encoder_{name}": value for name, value in features.items()}}
    # A decoder is causal, so no token sees the padding after it.
    text_inputs |= {
        "decoder_token_ids": decoder_ids,
        "decoder_padding_mask": tf.ones_like(decoder_ids),
    }
    text_inputs |= dict.fromkeys(_MEDIA_MASKS, tf.zeros_like(ids))
    text_inputs["position_ids"] = tf.zeros_like(ids) + tf.range(tf.shape(ids)[1])

    def value(name: str, spec: Any) -> tf.Tensor:
        """Returns one input, `[rows, ...]`. An unknown one is zeros, and empty on its open axes."""
        if name in text_inputs:
            return tf.cast(text_inputs[name], spec.dtype)
        if name in dummies:
            return tf.repeat(tf.cast(dummies[name], spec.dtype)[None], rows, 0)
        return tf.zeros([rows, *(size or 0 for size in spec.shape[1:])], spec.dtype)

    return {name: value(name, spec) for name, spec in input_specs(model).items()}


def input_specs(model: Any) -> dict[str, Any]:
    """Returns the model's inputs by name, as `keras.KerasTensor`s.

    A subclass with no functional graph of its own takes what its backbone takes.
    """
    # Gemma 3n declares a list, but is called with the dict that it keeps in this attribute.
    specs = getattr(model, "_model_inputs_dict", None) or getattr(model, "input", None)
    if specs is None and hasattr(model, "backbone"):
        return input_specs(model.backbone)
    if not (isinstance(specs, dict) and {"token_ids", "encoder_token_ids"} & specs.keys()):
        raise UnsupportedError(
            f"This {type(model).__name__} takes no token_ids, so tfexport cannot tell how it reads "
            "a text.",
            "Export a keras.Model that calls it, or use --tokenizer-only.",
        )
    return specs


def hidden_states_of(outputs: tf.Tensor | dict[str, tf.Tensor]) -> tf.Tensor:
    """Returns the hidden states, `[rows, tokens, width]`, among a backbone's outputs."""
    if isinstance(outputs, dict):
        return next(outputs[name] for name in _HIDDEN_NAMES if name in outputs)
    return outputs
