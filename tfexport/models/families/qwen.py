"""Reads Qwen 2 and Qwen 3."""

from dataclasses import replace
from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.llama import (
    DECODER_SETTINGS,
    WINDOW_SETTINGS,
    Biases,
    Llama,
    window_by_type,
)
from tfexport.models.families.rope import rope
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import LayerSpec, Spec
from tfexport.models.tuned.weights import Block


class Qwen2(Llama):
    """Qwen 2 is Llama with biases on the query, key and value."""

    model_types = ("qwen2",)
    keras_classes = ("QwenBackbone",)
    settings: tuple[str, ...] = (*DECODER_SETTINGS, *WINDOW_SETTINGS)
    # Qwen 2 has its biases whatever this says, and the tensors show whether they are there.
    harmless_settings: tuple[str, ...] = ("attention_bias",)

    def layer(self, config: Any, index: int, head_dim: int) -> LayerSpec:
        return LayerSpec(rope(config, head_dim), window_by_type(config, index))

    def biases(self, config: Any) -> Biases:
        return Biases(qkv=True, output=False, mlp=False)

    def keras_layer(self, backbone: Any, layer: Any, head_dim: int) -> LayerSpec:
        has_window = getattr(backbone, "use_sliding_window_attention", True)
        window = backbone.sliding_window_size if has_window else None
        return replace(super().keras_layer(backbone, layer, head_dim), sliding_window=window)


class Qwen3(Qwen2):
    """Qwen 3 has norms on the queries and keys, and biases only if its config says so."""

    model_types = ("qwen3",)
    keras_classes = ("Qwen3Backbone",)
    settings = (*Qwen2.settings, "attention_bias")

    def biases(self, config: Any) -> Biases:
        return Biases(qkv=config.attention_bias, output=config.attention_bias, mlp=False)

    def block(self, config: Any, spec: Spec, checkpoint: Checkpoint, path: str) -> Block:
        query_norm = self.norm(config, checkpoint, f"{path}.self_attn.q_norm", spec.head_dim)
        key_norm = self.norm(config, checkpoint, f"{path}.self_attn.k_norm", spec.head_dim)
        block = super().block(config, spec, checkpoint, path)
        return block._replace(query_norm=query_norm, key_norm=key_norm)

    def keras_block(self, layer: Any) -> Block:
        attention = layer._self_attention_layer
        block = super().keras_block(layer)
        return block._replace(
            query_norm=layers.norm(attention._query_dense_layer_norm),
            key_norm=layers.norm(attention._key_dense_layer_norm),
        )
