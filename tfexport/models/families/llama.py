"""Llama and SmolLM2, and the layout that most later decoders share with them."""

from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import Architecture, activation, head_dim, lm_head, token_table
from tfexport.models.families.rope import rope
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import LayerSpec, Spec
from tfexport.models.tuned.weights import Block, Model, Norm, Stack, fused, stacked

# Every family with this layout follows these.
DECODER_SETTINGS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"),
    *("num_key_value_heads", "hidden_act", "rms_norm_eps", "rope_parameters"),
    "original_max_position_embeddings",
)
# Transformers works `layer_types` out from the others, if the file has none.
WINDOW_SETTINGS = ("sliding_window", "layer_types", "use_sliding_window", "max_window_layers")


class Llama(Architecture):
    model_types: tuple[str, ...] = ("llama",)
    keras_classes: tuple[str, ...] = ("LlamaBackbone",)
    activation_setting = "hidden_act"
    settings: tuple[str, ...] = (*DECODER_SETTINGS, "attention_bias", "mlp_bias")

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        spec, width = self.spec(config), config.hidden_size
        blocks = [
            self.block(config, spec, checkpoint, f"layers.{i}") for i in range(len(spec.layers))
        ]
        decoder = Stack(
            spec,
            token_table(config, checkpoint, "embed_tokens.weight", "lm_head.weight"),
            stacked(blocks),
            final_norm=self.norm(config, checkpoint, "norm", width),
        )
        return Model(decoder=decoder, lm_head=lm_head(config, checkpoint, "embed_tokens.weight"))

    def spec(self, config: Any) -> Spec:
        heads = config.num_attention_heads
        size = getattr(config, "head_dim", None) or head_dim(config.hidden_size, heads)
        return Spec(
            layers=tuple(self.layer(config, i, size) for i in range(config.num_hidden_layers)),
            heads=heads,
            key_value_heads=config.num_key_value_heads,
            head_dim=size,
            activation=activation(config, self.activation_setting),
            causal=True,
            pre_norm=True,
            gated=True,
        )

    def layer(self, config: Any, index: int, size: int) -> LayerSpec:
        return LayerSpec(rope(config, size))

    def biases(self, config: Any) -> tuple[bool, bool, bool]:
        """Whether the query, key and value have one, the attention's output, and the MLP."""
        return config.attention_bias, config.attention_bias, config.mlp_bias

    def norm(self, config: Any, checkpoint: Checkpoint, name: str, width: int) -> Norm:
        return checkpoint.norm(name, "rms", config.rms_norm_eps, width, bias=False)

    def block(self, config: Any, spec: Spec, checkpoint: Checkpoint, at: str) -> Block:
        width, inner, linear = config.hidden_size, config.intermediate_size, checkpoint.linear
        in_bias, out_bias, mlp_bias = self.biases(config)
        queries, keys = spec.heads * spec.head_dim, spec.key_value_heads * spec.head_dim
        sizes = {"q": queries, "k": keys, "v": keys}
        qkv = (linear(f"{at}.self_attn.{x}_proj", n, width, in_bias) for x, n in sizes.items())
        up = (linear(f"{at}.mlp.{x}_proj", inner, width, mlp_bias) for x in ("gate", "up"))
        return Block(
            attention_norm=self.norm(config, checkpoint, f"{at}.input_layernorm", width),
            qkv=fused(*qkv),
            output=linear(f"{at}.self_attn.o_proj", width, queries, out_bias),
            mlp_norm=self.norm(config, checkpoint, f"{at}.post_attention_layernorm", width),
            up=fused(*up),
            down=linear(f"{at}.mlp.down_proj", width, inner, mlp_bias),
        )

    def from_keras(self, backbone: Any) -> Model:
        tokens, head = layers.embedding_and_head(backbone.token_embedding)
        blocks = stacked([self.keras_block(layer) for layer in backbone.transformer_layers])
        final = self.keras_norm(getattr(backbone, "layer_norm", None) or backbone.norm)
        decoder = Stack(self.keras_spec(backbone), tokens, blocks, final_norm=final)
        return Model(decoder=decoder, lm_head=head)

    def keras_spec(self, backbone: Any) -> Spec:
        heads, shared, size = self.keras_heads(backbone)
        own = tuple(
            self.keras_layer(backbone, layer, size) for layer in backbone.transformer_layers
        )
        return Spec(own, heads, shared, size, "silu", causal=True, pre_norm=True, gated=True)

    def keras_heads(self, backbone: Any) -> tuple[int, int, int]:
        """The query heads, the key and value heads, and their size."""
        heads = backbone.num_query_heads
        size = getattr(backbone, "head_dim", None) or backbone.hidden_dim // heads
        return heads, backbone.num_key_value_heads, size

    def keras_layer(self, backbone: Any, layer: Any, size: int) -> LayerSpec:
        return LayerSpec(layers.rope(layer._self_attention_layer.rotary_embedding_layer, size))

    def keras_norm(self, layer: Any) -> Norm:
        return layers.norm(layer)

    def keras_block(self, layer: Any) -> Block:
        qkv, output = layers.attention(layer._self_attention_layer)
        return Block(
            attention_norm=layers.norm(layer._self_attention_layernorm),
            qkv=fused(*qkv),
            output=output,
            mlp_norm=layers.norm(layer._feedforward_layernorm),
            up=layers.linear(layer._feedforward_gate_dense, layer._feedforward_intermediate_dense),
            down=layers.linear(layer._feedforward_output_dense),
        )

    def converter_config(self, config: Any) -> dict[str, Any]:
        settings = config.to_dict()
        if config.rope_parameters.get("rope_type") == "llama3":
            settings["rope_scaling"] = config.rope_parameters
        return settings


def window_by_type(config: Any, index: int) -> int | None:
    """The sliding window of a family whose config lists `layer_types`."""
    return config.sliding_window if config.layer_types[index] == "sliding_attention" else None
