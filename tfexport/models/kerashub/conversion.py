"""Loads a Transformers checkpoint into KerasHub's own backbone, with KerasHub's own converter.

The backbone holds no weights. Each is read from the checkpoint when a layer asks for it, so a
forward pass needs memory for one tensor at a time.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state
from keras_hub.src.utils.transformers.preset_loader import TransformersPresetLoader

from tfexport.errors import UnsupportedError, brief
from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.tuned.weights import LazyWeight
from tfexport.ops.buffers import shared_tensor

# Under this key, Keras's global state lists the variables that have no value yet.
_UNINITIALIZED = "uninitialized_variables"


class NoConverterError(UnsupportedError):
    """KerasHub has no converter for a checkpoint's model type."""


def has_converter(config: dict[str, Any]) -> bool:
    """Tells whether KerasHub has a converter for the contents of a config.json."""
    try:
        return bool(_converter(config))
    except (ValueError, KeyError):
        return False


def _converter(config: dict[str, Any]) -> Any:
    """Returns the module of KerasHub that converts the config's model type."""
    try:
        return TransformersPresetLoader("", config).converter
    except ValueError as error:
        # KerasHub has no type of exception for this.
        if "no converter" in str(error):
            raise NoConverterError(
                brief(error), "Use --match original and --graph auto, which need no converter."
            ) from error
        raise


def converted_backbone(config: dict[str, Any], checkpoint: Checkpoint) -> Any:
    """Returns KerasHub's float32 backbone for a checkpoint, with weights that are read on use.

    This raises `NoConverterError` if there is no converter, and whatever KerasHub does for any
    other config that it cannot convert.
    """
    converter = _converter(config)
    settings = converter.convert_backbone_config(config) | {"dtype": "float32"}
    uninitialized = list(global_state.get_global_attribute(_UNINITIALIZED) or ())
    try:
        # In here, a variable keeps its initializer in the place of a value, and calls it when read.
        with keras.StatelessScope(initialize_variables=False) as scope:
            backbone = converter.backbone_cls(**settings)
            converter.convert_weights(backbone, _LazyLoader(checkpoint), config)
        for variable in backbone.variables:
            if (value := scope.get_current_value(variable)) is not None:
                variable._initialize(value)
    finally:
        # If the new variables stayed on that list, the end of the next scope would read them all.
        global_state.set_global_attribute(_UNINITIALIZED, uninitialized)
    return backbone


def load_converted_weights(backbone: Any) -> Any:
    """Reads a converted backbone's weights into its variables, as a trace needs, and returns it."""
    for variable in backbone.variables:
        if variable._value is None:
            variable._deferred_initialize()
    return backbone


class _LazyLoader:
    """This stands in for KerasHub's `SafetensorLoader`, and gives each variable an initializer."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def _weight(self, key: str) -> LazyWeight:
        if key == "shared.weight" and not self._checkpoint.get(key):
            key = "decoder.embed_tokens.weight"
        if not (weight := self._checkpoint.get(key)):
            raise ValueError(f"the checkpoint has no {key}")
        return weight

    def get_tensor(self, hf_weight_key: str) -> np.ndarray:
        """Reads a tensor now, and returns it as float32 in its stored shape."""
        return self._weight(hf_weight_key).numpy()

    def port_weight(
        self, keras_variable: Any, hf_weight_key: str, hook_fn: Callable[..., Any] | None = None
    ) -> None:
        """Makes the variable read a tensor on use. `hook_fn` gives it the variable's shape."""
        # Many BERT checkpoints have no pooler, on which no hidden state depends.
        if hf_weight_key.startswith("pooler.") and not self._checkpoint.get(hf_weight_key):
            return
        weight = self._weight(hf_weight_key)

        def read(shape: tuple[int, ...], dtype: str) -> tf.Tensor:
            value = weight.numpy()
            if hook_fn:
                value = hook_fn(value, list(shape))
            value = np.asarray(value, dtype)
            if value.shape != tuple(shape):
                raise self._checkpoint.shape_error(hf_weight_key, weight.shape)
            return _to_tensor(value)

        keras_variable._initializer = read


def _to_tensor(array: np.ndarray) -> tf.Tensor:
    """Returns a tensor with the shape and the values of `array`.

    A hook mostly gives a transposed view, which TensorFlow copies far faster than NumPy does. So
    the array is handed over in the order of its memory, and TensorFlow transposes it.
    """
    memory_order = np.argsort(array.strides)[::-1]
    return tf.transpose(shared_tensor(np.transpose(array, memory_order)), np.argsort(memory_order))
