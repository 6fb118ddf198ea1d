"""Gemma 1, 2 and 3, for text: Llama with scaled embeddings, and norms that add 1 to their scale."""

from dataclasses import replace
from typing import Any

import numpy as np

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import require
from tfexport.models.families.llama import DECODER_SETTINGS, Llama, window_by_type
from tfexport.models.families.rope import rope
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import LayerSpec, Spec
from tfexport.models.tuned.weights import Block, LazyWeight, Linear, Norm, fused


def _from_one(norm: Norm) -> Norm:
    return norm._replace(scale=norm.scale.map(lambda scale: scale + 1))


class Gemma(Llama):
    """KerasHub has one backbone for Gemma 1 and 2, and Gemma 3's is laid out alike."""

    model_types: tuple[str, ...] = ("gemma",)
    keras_classes: tuple[str, ...] = ("GemmaBackbone",)
    settings: tuple[str, ...] = (*DECODER_SETTINGS, "attention_bias", "use_bidirectional_attention")
    # The first configs name the activation twice, and each generation reads one of the names.
    harmless_settings: tuple[str, ...] = ("hidden_activation",)

    def spec(self, config: Any) -> Spec:
        require(config, use_bidirectional_attention=False)
        return replace(super().spec(config), embedding_scale=config.hidden_size**0.5)

    def biases(self, config: Any) -> tuple[bool, bool, bool]:
        return config.attention_bias, config.attention_bias, False

    def norm(self, config: Any, checkpoint: Checkpoint, name: str, width: int) -> Norm:
        return _from_one(super().norm(config, checkpoint, name, width))

    def keras_spec(self, backbone: Any) -> Spec:
        require(backbone, use_bidirectional_attention=False, is_embedding_model=False)
        attention, width = backbone.transformer_layers[0].attention, backbone.hidden_dim
        by_width = (width // backbone.num_query_heads) ** -0.5
        return replace(
            super().keras_spec(backbone),
            activation="gelu-tanh",
            attention_scale=None if attention.query_head_dim_normalize else by_width,
            attention_softcap=attention.logit_soft_cap,
            embedding_scale=width**0.5,
            logit_softcap=backbone.final_logit_soft_cap,
        )

    def keras_layer(self, backbone: Any, layer: Any, size: int) -> LayerSpec:
        window = layer.sliding_window_size if layer.use_sliding_window_attention else None
        return LayerSpec(layers.rope(layer.attention.rope_layer, size), window)

    def keras_norm(self, layer: Any) -> Norm:
        return _from_one(layers.norm(layer))

    def keras_block(self, layer: Any) -> Block:
        def by_head(dense: Any) -> Linear:
            heads, width, size = dense.kernel.shape
            read = layers.lazy(dense, "kernel").numpy
            return Linear(LazyWeight((heads * size, width), (lambda: np.swapaxes(read(), 1, 2),)))

        def optional(owner: Any, name: str) -> Norm | None:
            return self.keras_norm(getattr(owner, name)) if hasattr(owner, name) else None

        attention = layer.attention
        qkv = attention.query_dense, attention.key_dense, attention.value_dense
        return Block(
            attention_norm=self.keras_norm(layer.pre_attention_norm),
            qkv=fused(*map(by_head, qkv)),
            output=layers.linear(attention.output_dense, input_axes=2),
            mlp_norm=self.keras_norm(layer.pre_ffw_norm),
            up=layers.linear(layer.gating_ffw, layer.gating_ffw_2),
            down=layers.linear(layer.ffw_linear),
            query_norm=optional(attention, "query_norm"),
            key_norm=optional(attention, "key_norm"),
            attention_output_norm=optional(layer, "post_attention_norm"),
            mlp_output_norm=optional(layer, "post_ffw_norm"),
        )


class Gemma2(Gemma):
    model_types: tuple[str, ...] = ("gemma2",)
    keras_classes: tuple[str, ...] = ()
    activation_setting = "hidden_activation"
    settings: tuple[str, ...] = (
        *Gemma.settings,
        *("hidden_activation", "query_pre_attn_scalar", "sliding_window", "layer_types"),
        *("attn_logit_softcapping", "final_logit_softcapping"),
    )
    harmless_settings: tuple[str, ...] = ("sliding_window_size",)

    def spec(self, config: Any) -> Spec:
        scalar = config.query_pre_attn_scalar
        return replace(
            super().spec(config),
            attention_scale=None if scalar == config.head_dim else scalar**-0.5,
            attention_softcap=config.attn_logit_softcapping,
            logit_softcap=config.final_logit_softcapping,
        )

    def layer(self, config: Any, index: int, size: int) -> LayerSpec:
        return LayerSpec(
            rope(config, size, config.layer_types[index]), window_by_type(config, index)
        )

    def block(self, config: Any, spec: Spec, checkpoint: Checkpoint, at: str) -> Block:
        def norm(name: str) -> Norm:
            return self.norm(config, checkpoint, f"{at}.{name}_layernorm", config.hidden_size)

        return (
            super()
            .block(config, spec, checkpoint, at)
            ._replace(
                attention_output_norm=norm("post_attention"),
                mlp_norm=norm("pre_feedforward"),
                mlp_output_norm=norm("post_feedforward"),
            )
        )


class Gemma3(Gemma2):
    model_types = ("gemma3_text", "gemma3")
    keras_classes = ("Gemma3Backbone",)
    prefix = r"(model\.|language_model\.)+"
    keras_stop_tokens = ("<end_of_turn>",)
    settings = (*Gemma2.settings, "sliding_window_pattern", "rope_local_base_freq")
    harmless_settings = ("vision_config", "mm_tokens_per_image")

    def spec(self, config: Any) -> Spec:
        # Transformers keeps this setting, and does not apply it.
        return replace(super().spec(config), attention_softcap=None)

    def block(self, config: Any, spec: Spec, checkpoint: Checkpoint, at: str) -> Block:
        query, key = (
            self.norm(config, checkpoint, f"{at}.self_attn.{x}_norm", spec.head_dim) for x in "qk"
        )
        return super().block(config, spec, checkpoint, at)._replace(query_norm=query, key_norm=key)
