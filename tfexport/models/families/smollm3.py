"""Reads SmolLM3."""

from typing import Any

from tfexport.models.families.llama import WINDOW_SETTINGS, Llama, window_by_type
from tfexport.models.families.rope import rope
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import LayerSpec, Rope
from tfexport.models.tuned.weights import Block


class SmolLM3(Llama):
    """SmolLM3 is Llama with no RoPE in some layers."""

    model_types = ("smollm3",)
    keras_classes = ("SmolLM3Backbone",)
    settings = (*Llama.settings, *WINDOW_SETTINGS, "no_rope_layers", "no_rope_layer_interval")

    def layer(self, config: Any, index: int, head_dim: int) -> LayerSpec:
        # Despite its name, `no_rope_layers` holds 1 for a layer that has RoPE.
        has_rope = config.no_rope_layers[index]
        layer_rope = rope(config, head_dim) if has_rope else None
        return LayerSpec(layer_rope, window_by_type(config, index))

    def keras_heads(self, backbone: Any) -> tuple[int, int, int]:
        head_dim = backbone.transformer_layers[0].self_attn.head_dim
        return backbone.num_attention_heads, backbone.num_key_value_heads, head_dim

    def keras_layer(self, backbone: Any, layer: Any, head_dim: int) -> LayerSpec:
        frequencies = layers.floats(layer.self_attn.rotary_embedding.inv_freq)
        return LayerSpec(Rope(frequencies) if layer.self_attn.use_rope else None)

    def keras_block(self, layer: Any) -> Block:
        attention = layer.self_attn
        return Block(
            attention_norm=layers.norm(layer.input_layernorm),
            qkv=layers.linear(attention.q_proj, attention.k_proj, attention.v_proj),
            output=layers.linear(attention.o_proj, input_axes=2),
            mlp_norm=layers.norm(layer.post_attention_layernorm),
            up=layers.linear(layer.mlp.gate_proj, layer.mlp.up_proj),
            down=layers.linear(layer.mlp.down_proj),
        )
