"""Mistral: Llama with one sliding window for all layers."""

from dataclasses import replace
from typing import Any

from tfexport.architectures.llama import Llama
from tfexport.architectures.positions import rope
from tfexport.modeling.spec import LayerSpec


class Mistral(Llama):
    model_types = ("mistral",)
    keras_classes = ("MistralBackbone",)

    def layer(self, config: Any, index: int, size: int) -> LayerSpec:
        return LayerSpec(rope(config, size), config.sliding_window)

    def biases(self, config: Any) -> tuple[bool, bool, bool]:
        return False, False, False

    def keras_layer(self, backbone: Any, layer: Any, size: int) -> LayerSpec:
        found = super().keras_layer(backbone, layer, size)
        return replace(found, sliding_window=backbone.sliding_window)
