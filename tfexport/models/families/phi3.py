"""Phi-3: Llama with fused projections, LongRoPE, and RoPE on part of each head."""

from typing import Any

import numpy as np

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.llama import DECODER_SETTINGS, Llama
from tfexport.models.families.rope import rope
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import LayerSpec, Rope, Spec
from tfexport.models.tuned.weights import Block, fused


class Phi3(Llama):
    model_types = ("phi3",)
    keras_classes = ("Phi3Backbone",)
    keras_stop_tokens = ("<|end|>",)
    settings = (*DECODER_SETTINGS, "sliding_window", "partial_rotary_factor")
    # Phi-4's configs have these, and its own code does not read them either.
    harmless_settings = ("full_attn_mod", "interpolate_factor")

    def layer(self, config: Any, index: int, size: int) -> LayerSpec:
        turned = int(size * config.rope_parameters.get("partial_rotary_factor", 1.0))
        return LayerSpec(rope(config, turned), config.sliding_window)

    def block(self, config: Any, spec: Spec, checkpoint: Checkpoint, at: str) -> Block:
        width, inner, linear = config.hidden_size, config.intermediate_size, checkpoint.linear
        queries, keys = spec.heads * spec.head_dim, spec.key_value_heads * spec.head_dim
        return Block(
            attention_norm=self.norm(config, checkpoint, f"{at}.input_layernorm", width),
            qkv=linear(f"{at}.self_attn.qkv_proj", queries + 2 * keys, width, bias=False),
            output=linear(f"{at}.self_attn.o_proj", width, queries, bias=False),
            mlp_norm=self.norm(config, checkpoint, f"{at}.post_attention_layernorm", width),
            up=linear(f"{at}.mlp.gate_up_proj", 2 * inner, width, bias=False),
            down=linear(f"{at}.mlp.down_proj", width, inner, bias=False),
        )

    def keras_layer(self, backbone: Any, layer: Any, size: int) -> LayerSpec:
        plain = layers.rope(rotary := layer.attention.rotary_embedding_layer, size)
        if not backbone.rope_scaling_type:
            return LayerSpec(plain)
        short, long = (
            layers.floats(np.divide(plain.frequencies, factors, dtype=np.float32))
            for factors in (backbone.rope_scaling_short_factor, backbone.rope_scaling_long_factor)
        )
        scale, length = rotary.embedding_scaling_factor, backbone.pretraining_sequence_length
        return LayerSpec(Rope(short, scale, long, length))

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
