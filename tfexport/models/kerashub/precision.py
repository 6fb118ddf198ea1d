"""Makes float32 copies of KerasHub models that compute in a narrower type, such as bfloat16."""

from typing import Any

import keras

from tfexport.errors import UnsupportedError
from tfexport.models.kerashub.layers import to_float32


def in_float32(backbone: Any) -> Any:
    """Returns the backbone, or a float32 copy if it computes in another type.

    Exports run in float32, so a quantized backbone is refused.
    """
    layers = backbone._flatten_layers()
    if any(getattr(layer, "quantization_mode", None) for layer in layers):
        raise UnsupportedError(
            "This model is quantized, and tfexport's models run in float32.",
            "Export the model from before `quantize()`, or use --tokenizer-only.",
        )
    if all(layer.compute_dtype == "float32" for layer in layers if layer.weights):
        return backbone
    config = backbone.get_config() | {"dtype": "float32"}
    if hasattr(backbone, "tie_word_embeddings"):
        # Llama's config leaves this out.
        config["tie_word_embeddings"] = backbone.tie_word_embeddings
    copy = type(backbone).from_config(config)
    for source, target in zip(layers, copy._flatten_layers(), strict=True):
        if getattr(source, "lora_rank", None) and not target.lora_enabled:
            target.enable_lora(source.lora_rank, getattr(source, "lora_alpha", None))
        source_variables = {variable.name: variable for variable in _direct_variables(source)}
        for variable in _direct_variables(target):
            variable.assign(keras.ops.cast(source_variables[variable.name].value, variable.dtype))
    return copy


def _direct_variables(layer: Any) -> list[Any]:
    """Returns a layer's variables, without those of its sublayers."""
    return layer._trainable_variables + layer._non_trainable_variables


def task_in_float32(task: Any) -> Any:
    """Returns the task, or a float32 copy with no preprocessor if it computes in another type."""
    backbone = in_float32(task.backbone)
    if backbone is task.backbone:
        return task
    copy = type(task).from_config(task.get_config() | {"backbone": backbone, "preprocessor": None})
    for source, target in zip(_head_weights(task), _head_weights(copy), strict=True):
        target.assign(to_float32(source))
    return copy


def _head_weights(task: Any) -> list[Any]:
    backbone_ids = {id(weight) for weight in task.backbone.weights}
    return [weight for weight in task.weights if id(weight) not in backbone_ids]
