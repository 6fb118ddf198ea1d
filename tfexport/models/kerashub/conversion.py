"""A Transformers checkpoint in KerasHub's own backbone, by KerasHub's own converter.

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

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.ops.buffers import shared_tensor

_WAITING = "uninitialized_variables"


class _Unrounded(np.ndarray):
    """Mistral's converter casts to float16, which a reference for float32 weights must not."""

    def astype(self, *_: Any, **__: Any) -> Any:
        return self


def has_converter(config: dict[str, Any]) -> bool:
    try:
        return bool(TransformersPresetLoader("", config).converter)
    except (ValueError, KeyError):
        return False


def converted_backbone(config: dict[str, Any], checkpoint: Checkpoint, exact: bool = False) -> Any:
    """Raises whatever KerasHub does for a config that it cannot convert."""
    converter = TransformersPresetLoader("", config).converter
    settings = converter.convert_backbone_config(config) | {"dtype": "float32"}
    waiting = list(global_state.get_global_attribute(_WAITING) or ())
    try:
        # In here, a variable keeps its initializer in the place of a value, and calls it when read.
        with keras.StatelessScope(initialize_variables=False) as scope:
            backbone = converter.backbone_cls(**settings)
            converter.convert_weights(backbone, _Loader(checkpoint, exact), config)
        for variable in backbone.variables:
            if (value := scope.get_current_value(variable)) is not None:
                variable._initialize(value)
    finally:
        # Or the end of the next such scope would fill them all.
        global_state.set_global_attribute(_WAITING, waiting)
    return backbone


def fill(backbone: Any) -> Any:
    """Reads a converted backbone's weights into its variables, which a trace needs."""
    for variable in backbone.variables:
        if variable._value is None:
            variable._deferred_initialize()
    return backbone


class _Loader:
    """Stands in for KerasHub's `SafetensorLoader`."""

    def __init__(self, checkpoint: Checkpoint, exact: bool) -> None:
        self._checkpoint, self._kind = checkpoint, _Unrounded if exact else np.ndarray

    def _weight(self, key: str) -> Any:
        if key == "shared.weight" and not self._checkpoint.get(key):
            key = "decoder.embed_tokens.weight"
        if not (weight := self._checkpoint.get(key)):
            raise ValueError(f"the checkpoint has no {key}")
        return weight

    def get_tensor(self, hf_weight_key: str) -> np.ndarray:
        return self._weight(hf_weight_key).numpy()

    def port_weight(
        self, keras_variable: Any, hf_weight_key: str, hook_fn: Callable[..., Any] | None = None
    ) -> None:
        # Many BERT checkpoints have no pooler, on which no hidden state depends.
        if hf_weight_key.startswith("pooler.") and not self._checkpoint.get(hf_weight_key):
            return
        weight = self._weight(hf_weight_key)

        def read(shape: tuple[int, ...], dtype: str) -> tf.Tensor:
            value = weight.numpy().view(self._kind)
            value = np.asarray(hook_fn(value, list(shape)) if hook_fn else value, dtype)
            if value.shape != tuple(shape):
                raise self._checkpoint.misfit(hf_weight_key, weight.shape)
            return _tensor(value)

        keras_variable._initializer = read


def _tensor(value: np.ndarray) -> tf.Tensor:
    """A hook mostly gives a transposed view, which TensorFlow copies far faster than NumPy does."""
    order = np.argsort(value.strides)[::-1]
    return tf.transpose(shared_tensor(np.transpose(value, order)), np.argsort(order))
