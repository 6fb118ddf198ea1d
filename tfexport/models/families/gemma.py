"""Reads the text models of Gemma 1, 2 and 3."""

from dataclasses import replace
from typing import Any

import numpy as np

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import require
from tfexport.models.families.llama import DECODER_SETTINGS, Biases, Llama, window_by_type
from tfexport.models.families.rope import rope
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import LayerSpec, Spec
from tfexport.models.tuned.weights import Block, LazyWeight, Linear, Norm, fused


def _add_one_to_scale(norm: Norm) -> Norm:
    """Returns a plain norm for one of Gemma's, which multiplies by `1 + scale`."""
    return norm._replace(scale=norm.scale.map(lambda scale: scale + 1))


def _per_head_linear(dense: Any) -> Linear:
    """Returns a kernel `[heads * head_dim, width]` for KerasHub's `[heads, width, head_dim]`."""
    heads, width, head_dim = dense.kernel.shape
    kernel = layers.lazy(dense, "kernel")

    def read() -> np.ndarray:
        return np.swapaxes(kernel.numpy(), 1, 2)

    return Linear(LazyWeight((heads * head_dim, width), (read,)))


class Gemma(Llama):
    """Gemma is Llama with scaled embeddings, and norms that add 1 to their scale.

    KerasHub has one backbone for Gemma 1 and 2, and Gemma 3's is laid out alike, so the `keras_…`
    methods here read all three.
    """

    model_types: tuple[str, ...] = ("gemma",)
    keras_classes: tuple[str, ...] = ("GemmaBackbone",)
    settings: tuple[str, ...] = (*DECODER_SETTINGS, "attention_bias", "use_bidirectional_attention")
    # The first configs name the activation twice, and each version of Gemma reads one of the names.
    harmless_settings: tuple[str, ...] = ("hidden_activation",)

    def spec(self, config: Any) -> Spec:
        require(config, use_bidirectional_attention=False)
        return replace(super().spec(config), embedding_scale=config.hidden_size**0.5)

    def biases(self, config: Any) -> Biases:
        return Biases(qkv=config.attention_bias, output=config.attention_bias, mlp=False)

    def norm(self, config: Any, checkpoint: Checkpoint, name: str, width: int) -> Norm:
        return _add_one_to_scale(super().norm(config, checkpoint, name, width))

    def keras_spec(self, backbone: Any) -> Spec:
        require(backbone, use_bidirectional_attention=False, is_embedding_model=False)
        attention = backbone.transformer_layers[0].attention
        scale_by_width = (backbone.hidden_dim // backbone.num_query_heads) ** -0.5
        return replace(
            super().keras_spec(backbone),
            activation="gelu-tanh",
            attention_scale=None if attention.query_head_dim_normalize else scale_by_width,
            attention_softcap=attention.logit_soft_cap,
            embedding_scale=backbone.hidden_dim**0.5,
            logit_softcap=backbone.final_logit_soft_cap,
        )

    def keras_layer(self, backbone: Any, layer: Any, head_dim: int) -> LayerSpec:
        window = layer.sliding_window_size if layer.use_sliding_window_attention else None
        return LayerSpec(layers.rope(layer.attention.rope_layer, head_dim), window)

    def keras_norm(self, layer: Any) -> Norm:
        return _add_one_to_scale(layers.norm(layer))

    def keras_block(self, layer: Any) -> Block:
        def optional_norm(owner: Any, name: str) -> Norm | None:
            return self.keras_norm(getattr(owner, name)) if hasattr(owner, name) else None

        attention = layer.attention
        qkv = (attention.query_dense, attention.key_dense, attention.value_dense)
        return Block(
            attention_norm=self.keras_norm(layer.pre_attention_norm),
            qkv=fused(*map(_per_head_linear, qkv)),
            output=layers.linear(attention.output_dense, input_axes=2),
            mlp_norm=self.keras_norm(layer.pre_ffw_norm),
            up=layers.linear(layer.gating_ffw, layer.gating_ffw_2),
            down=layers.linear(layer.ffw_linear),
            query_norm=optional_norm(attention, "query_norm"),
            key_norm=optional_norm(attention, "key_norm"),
            attention_output_norm=optional_norm(layer, "post_attention_norm"),
            mlp_output_norm=optional_norm(layer, "post_ffw_norm"),
        )


class Gemma2(Gemma):
    """Gemma 2 adds soft caps, sliding windows, and norms on the outputs of attention and MLP."""

    model_types: tuple[str, ...] = ("gemma2",)
    keras_classes: tuple[str, ...] = ()
    activation_setting = "hidden_activation"
    settings: tuple[str, ...] = (
        *Gemma.settings,
        "hidden_activation",
        "query_pre_attn_scalar",
        "sliding_window",
        "layer_types",
        "attn_logit_softcapping",
        "final_logit_softcapping",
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

    def layer(self, config: Any, index: int, head_dim: int) -> LayerSpec:
        layer_rope = rope(config, head_dim, config.layer_types[index])
        return LayerSpec(layer_rope, window_by_type(config, index))

    def block(self, config: Any, spec: Spec, checkpoint: Checkpoint, path: str) -> Block:
        def norm(name: str) -> Norm:
            return self.norm(config, checkpoint, f"{path}.{name}", config.hidden_size)

        block = super().block(config, spec, checkpoint, path)
        return block._replace(
            attention_output_norm=norm("post_attention_layernorm"),
            mlp_norm=norm("pre_feedforward_layernorm"),
            mlp_output_norm=norm("post_feedforward_layernorm"),
        )


class Gemma3(Gemma2):
    """Gemma 3 adds norms on the queries and keys, and has no soft cap in attention."""

    model_types = ("gemma3_text", "gemma3")
    keras_classes = ("Gemma3Backbone",)
    prefix = r"(model\.|language_model\.)+"
    keras_stop_tokens = ("<end_of_turn>",)
    settings = (*Gemma2.settings, "sliding_window_pattern", "rope_local_base_freq")
    harmless_settings = ("vision_config", "mm_tokens_per_image")

    def spec(self, config: Any) -> Spec:
        # Transformers keeps `attn_logit_softcapping` in the config, and does not apply it.
        return replace(super().spec(config), attention_softcap=None)

    def block(self, config: Any, spec: Spec, checkpoint: Checkpoint, path: str) -> Block:
        query_norm = self.norm(config, checkpoint, f"{path}.self_attn.q_norm", spec.head_dim)
        key_norm = self.norm(config, checkpoint, f"{path}.self_attn.k_norm", spec.head_dim)
        block = super().block(config, spec, checkpoint, path)
        return block._replace(query_norm=query_norm, key_norm=key_norm)
