"""Float32 copies of KerasHub models that compute in less."""

from typing import Any

import keras

from tfexport.errors import UnsupportedError
from tfexport.models.kerashub.layers import array


def in_float32(backbone: Any) -> Any:
    """The backbone, or a float32 copy if it computes in less: exports run in float32."""
    layers = backbone._flatten_layers()
    if any(getattr(layer, "quantization_mode", None) for layer in layers):
        raise UnsupportedError(
            "This model is quantized, and tfexport's models run in float32. Export the model "
            "from before `quantize()`, or use --tokenizer-only."
        )
    if all(layer.compute_dtype == "float32" for layer in layers if layer.weights):
        return backbone
    config = backbone.get_config() | {"dtype": "float32"}
    if hasattr(backbone, "tie_word_embeddings"):
        # Llama's config leaves this out.
        config["tie_word_embeddings"] = backbone.tie_word_embeddings
    wide = type(backbone).from_config(config)
    for old, new in zip(layers, wide._flatten_layers(), strict=True):
        if getattr(old, "lora_rank", None) and not new.lora_enabled:
            new.enable_lora(old.lora_rank, getattr(old, "lora_alpha", None))
        held = {v.name: v for v in old._trainable_variables + old._non_trainable_variables}
        for weight in new._trainable_variables + new._non_trainable_variables:
            weight.assign(keras.ops.cast(held[weight.name].value, weight.dtype))
    return wide


def task_in_float32(task: Any) -> Any:
    """The task, or a float32 copy if it computes in less."""
    if (backbone := in_float32(task.backbone)) is task.backbone:
        return task
    parts = {"backbone": backbone, "preprocessor": None}
    wide = type(task).from_config(task.get_config() | parts)
    for old, new in zip(_head_weights(task), _head_weights(wide), strict=True):
        new.assign(array(old))
    return wide


def _head_weights(task: Any) -> list[Any]:
    body = {id(weight) for weight in task.backbone.weights}
    return [weight for weight in task.weights if id(weight) not in body]
