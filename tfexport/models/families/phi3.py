"""Reads Phi-3, and the Phi-4 models that have its model type."""

from typing import Any

import numpy as np

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.llama import DECODER_SETTINGS, Llama
from tfexport.models.families.rope import rope
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import LayerSpec, Rope, Spec
from tfexport.models.tuned.weights import Block, Linear, fused


class Phi3(Llama):
    """Phi-3 is Llama with fused projections, LongRoPE, and RoPE on part of each head."""

    model_types = ("phi3",)
    keras_classes = ("Phi3Backbone",)
    keras_stop_tokens = ("<|end|>",)
    settings = (*DECODER_SETTINGS, "sliding_window", "partial_rotary_factor")
    # Phi-4's configs have these, and its own code does not read them either.
    harmless_settings = ("full_attn_mod", "interpolate_factor")

    def layer(self, config: Any, index: int, head_dim: int) -> LayerSpec:
        rotary_dim = int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1.0))
        return LayerSpec(rope(config, rotary_dim), config.sliding_window)

    def block(self, config: Any, spec: Spec, checkpoint: Checkpoint, path: str) -> Block:
        width = config.hidden_size
        mlp_width = config.intermediate_size
        query_width = spec.heads * spec.head_dim
        key_value_width = spec.key_value_heads * spec.head_dim

        def linear(name: str, outputs: int, inputs: int) -> Linear:
            return checkpoint.linear(f"{path}.{name}", outputs, inputs, bias=False)

        return Block(
            attention_norm=self.norm(config, checkpoint, f"{path}.input_layernorm", width),
            qkv=linear("self_attn.qkv_proj", query_width + 2 * key_value_width, width),
            output=linear("self_attn.o_proj", width, query_width),
            mlp_norm=self.norm(config, checkpoint, f"{path}.post_attention_layernorm", width),
            up=linear("mlp.gate_up_proj", 2 * mlp_width, width),
            down=linear("mlp.down_proj", width, mlp_width),
        )

    def keras_layer(self, backbone: Any, layer: Any, head_dim: int) -> LayerSpec:
        rotary = layer.attention.rotary_embedding_layer
        unscaled = layers.rope(rotary, head_dim)
        if not backbone.rope_scaling_type:
            return LayerSpec(unscaled)

        def divided_by(factors: list[float]) -> tuple[float, ...]:
            return layers.floats(np.divide(unscaled.frequencies, factors, dtype=np.float32))

        long_rope = Rope(
            frequencies=divided_by(backbone.rope_scaling_short_factor),
            scale=rotary.embedding_scaling_factor,
            long_frequencies=divided_by(backbone.rope_scaling_long_factor),
            short_length=backbone.pretraining_sequence_length,
        )
        return LayerSpec(long_rope)

    def keras_block(self, layer: Any) -> Block:
        qkv, output = layers.attention(layer.attention)
        return Block(
            attention_norm=layers.norm(layer.pre_attention_layernorm),
            qkv=fused(*qkv),
            output=output,
            mlp_norm=layers.norm(layer.post_attention_layernorm),
            up=layers.linear(layer.feedforward_gate_dense, layer.feedforward_intermediate_dense),
            down=layers.linear(layer.feedforward_output_dense),
        )
