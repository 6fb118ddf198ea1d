"""Qwen 2 and 3: Llama with biases on the query, key and value, or with norms on the first two."""

from dataclasses import replace
from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.llama import DECODER_SETTINGS, WINDOW_SETTINGS, Llama, window_by_type
from tfexport.models.families.rope import rope
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import LayerSpec, Spec
from tfexport.models.tuned.weights import Block


class Qwen2(Llama):
    model_types = ("qwen2",)
    keras_classes = ("QwenBackbone",)
    settings: tuple[str, ...] = (*DECODER_SETTINGS, *WINDOW_SETTINGS)
    # Qwen 2 has its biases whatever this says, and the tensors show whether they are there.
    harmless_settings: tuple[str, ...] = ("attention_bias",)

    def layer(self, config: Any, index: int, size: int) -> LayerSpec:
        return LayerSpec(rope(config, size), window_by_type(config, index))

    def biases(self, config: Any) -> tuple[bool, bool, bool]:
        return True, False, False

    def keras_layer(self, backbone: Any, layer: Any, size: int) -> LayerSpec:
        slides = getattr(backbone, "use_sliding_window_attention", True)
        window = backbone.sliding_window_size if slides else None
        return replace(super().keras_layer(backbone, layer, size), sliding_window=window)


class Qwen3(Qwen2):
    model_types = ("qwen3",)
    keras_classes = ("Qwen3Backbone",)
    settings = (*Qwen2.settings, "attention_bias")

    def biases(self, config: Any) -> tuple[bool, bool, bool]:
        return config.attention_bias, config.attention_bias, False

    def block(self, config: Any, spec: Spec, checkpoint: Checkpoint, at: str) -> Block:
        query, key = (
            self.norm(config, checkpoint, f"{at}.self_attn.{x}_norm", spec.head_dim) for x in "qk"
        )
        return super().block(config, spec, checkpoint, at)._replace(query_norm=query, key_norm=key)

    def keras_block(self, layer: Any) -> Block:
        attention = layer._self_attention_layer
        return (
            super()
            .keras_block(layer)
            ._replace(
                query_norm=layers.norm(attention._query_dense_layer_norm),
                key_norm=layers.norm(attention._key_dense_layer_norm),
            )
        )
