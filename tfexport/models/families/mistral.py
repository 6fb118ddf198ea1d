"""Reads Mistral and Ministral."""

from dataclasses import replace
from typing import Any

from tfexport.models.families.llama import DECODER_SETTINGS, Biases, Llama, window_by_type
from tfexport.models.families.rope import rope
from tfexport.models.tuned.spec import LayerSpec


class Mistral(Llama):
    """Mistral is Llama with one sliding window for all layers."""

    model_types: tuple[str, ...] = ("mistral",)
    keras_classes: tuple[str, ...] = ("MistralBackbone",)
    settings: tuple[str, ...] = (*DECODER_SETTINGS, "sliding_window")

    def layer(self, config: Any, index: int, head_dim: int) -> LayerSpec:
        return LayerSpec(rope(config, head_dim), config.sliding_window)

    def biases(self, config: Any) -> Biases:
        return Biases(qkv=False, output=False, mlp=False)

    def keras_layer(self, backbone: Any, layer: Any, head_dim: int) -> LayerSpec:
        layer_spec = super().keras_layer(backbone, layer, head_dim)
        return replace(layer_spec, sliding_window=backbone.sliding_window)


class Ministral(Mistral):
    """Ministral has the sliding window in only some layers.

    Transformers also takes a `mistral` config that has `layer_types` for Ministral's.
    """

    model_types = ("ministral",)
    keras_classes = ()
    settings = (*Mistral.settings, "layer_types")

    def layer(self, config: Any, index: int, head_dim: int) -> LayerSpec:
        return LayerSpec(rope(config, head_dim), window_by_type(config, index))
