"""Mistral: Llama with one sliding window for all layers. Ministral has it in only some."""

from dataclasses import replace
from typing import Any

from tfexport.models.families.llama import DECODER_SETTINGS, Llama, window_by_type
from tfexport.models.families.rope import rope
from tfexport.models.tuned.spec import LayerSpec


class Mistral(Llama):
    model_types: tuple[str, ...] = ("mistral",)
    keras_classes: tuple[str, ...] = ("MistralBackbone",)
    settings: tuple[str, ...] = (*DECODER_SETTINGS, "sliding_window")

    def layer(self, config: Any, index: int, size: int) -> LayerSpec:
        return LayerSpec(rope(config, size), config.sliding_window)

    def biases(self, config: Any) -> tuple[bool, bool, bool]:
        return False, False, False

    def keras_layer(self, backbone: Any, layer: Any, size: int) -> LayerSpec:
        found = super().keras_layer(backbone, layer, size)
        return replace(found, sliding_window=backbone.sliding_window)


class Ministral(Mistral):
    """Transformers also takes a `mistral` config that has `layer_types` for this."""

    model_types = ("ministral",)
    keras_classes = ()
    settings = (*Mistral.settings, "layer_types")

    def layer(self, config: Any, index: int, size: int) -> LayerSpec:
        return LayerSpec(rope(config, size), window_by_type(config, index))
