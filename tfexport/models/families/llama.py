"""Reads Llama and SmolLM2, and holds the layout that most later decoders share with them."""

from typing import Any, NamedTuple

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import (
    Architecture,
    activation,
    default_head_dim,
    lm_head,
    token_embeddings,
)
from tfexport.models.families.rope import rope
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import LayerSpec, Spec
from tfexport.models.tuned.weights import Block, Linear, Model, Norm, Stack, fused, stacked

# Every family with Llama's layout follows these settings of its config.
DECODER_SETTINGS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "head_dim",
    "num_key_value_heads",
    "hidden_act",
    "rms_norm_eps",
    "rope_parameters",
    "original_max_position_embeddings",
)
# These settings say which layers have a sliding window. Transformers works `layer_types` out from
# the others, if config.json has none.
WINDOW_SETTINGS = ("sliding_window", "layer_types", "use_sliding_window", "max_window_layers")


class Biases(NamedTuple):
    """These flags tell which projections of a layer have a bias."""

    qkv: bool
    # This is for the attention's output projection.
    output: bool
    mlp: bool


class Llama(Architecture):
    """Llama is a pre-norm decoder with RMS norms, RoPE and a gated MLP.

    A subclass overrides the parts that differ. The `keras_…` methods read a KerasHub backbone, and
    the others read a Transformers config and checkpoint.
    """

    model_types: tuple[str, ...] = ("llama",)
    keras_classes: tuple[str, ...] = ("LlamaBackbone",)
    settings: tuple[str, ...] = (*DECODER_SETTINGS, "attention_bias", "mlp_bias")
    # This setting of the config names the MLP's activation.
    activation_setting = "hidden_act"

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        spec = self.spec(config)
        blocks = [
            self.block(config, spec, checkpoint, f"layers.{i}") for i in range(len(spec.layers))
        ]
        decoder = Stack(
            spec,
            token_embeddings(config, checkpoint, "embed_tokens.weight", "lm_head.weight"),
            stacked(blocks),
            final_norm=self.norm(config, checkpoint, "norm", config.hidden_size),
        )
        return Model(decoder=decoder, lm_head=lm_head(config, checkpoint, "embed_tokens.weight"))

    def spec(self, config: Any) -> Spec:
        """Returns the config's choices that change the decoder's maths."""
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or default_head_dim(config.hidden_size, heads)
        return Spec(
            layers=tuple(self.layer(config, i, head_dim) for i in range(config.num_hidden_layers)),
            heads=heads,
            key_value_heads=config.num_key_value_heads,
            head_dim=head_dim,
            activation=activation(config, self.activation_setting),
            causal=True,
            pre_norm=True,
            gated=True,
        )

    def layer(self, config: Any, index: int, head_dim: int) -> LayerSpec:
        """Returns the RoPE and the sliding window of the layer `index`."""
        return LayerSpec(rope(config, head_dim))

    def biases(self, config: Any) -> Biases:
        """Returns which projections have a bias."""
        return Biases(qkv=config.attention_bias, output=config.attention_bias, mlp=config.mlp_bias)

    def norm(self, config: Any, checkpoint: Checkpoint, name: str, width: int) -> Norm:
        """Returns the RMS norm `name`, whose scale is `[width]`."""
        return checkpoint.norm(name, "rms", config.rms_norm_eps, width, bias=False)

    def block(self, config: Any, spec: Spec, checkpoint: Checkpoint, path: str) -> Block:
        """Returns the weights of the layer at `path` in the checkpoint, such as `layers.0`."""
        width = config.hidden_size
        mlp_width = config.intermediate_size
        query_width = spec.heads * spec.head_dim
        key_value_width = spec.key_value_heads * spec.head_dim
        biases = self.biases(config)

        def linear(name: str, outputs: int, inputs: int, bias: bool) -> Linear:
            return checkpoint.linear(f"{path}.{name}", outputs, inputs, bias)

        return Block(
            attention_norm=self.norm(config, checkpoint, f"{path}.input_layernorm", width),
            qkv=fused(
                linear("self_attn.q_proj", query_width, width, biases.qkv),
                linear("self_attn.k_proj", key_value_width, width, biases.qkv),
                linear("self_attn.v_proj", key_value_width, width, biases.qkv),
            ),
            output=linear("self_attn.o_proj", width, query_width, biases.output),
            mlp_norm=self.norm(config, checkpoint, f"{path}.post_attention_layernorm", width),
            up=fused(
                linear("mlp.gate_proj", mlp_width, width, biases.mlp),
                linear("mlp.up_proj", mlp_width, width, biases.mlp),
            ),
            down=linear("mlp.down_proj", width, mlp_width, biases.mlp),
        )

    def from_keras(self, backbone: Any) -> Model:
        tokens, head = layers.embedding_and_head(backbone.token_embedding)
        blocks = stacked([self.keras_block(layer) for layer in backbone.transformer_layers])
        final_norm = self.keras_norm(getattr(backbone, "layer_norm", None) or backbone.norm)
        decoder = Stack(self.keras_spec(backbone), tokens, blocks, final_norm=final_norm)
        return Model(decoder=decoder, lm_head=head)

    def keras_spec(self, backbone: Any) -> Spec:
        """Returns the backbone's choices that change the decoder's maths."""
        heads, key_value_heads, head_dim = self.keras_heads(backbone)
        layer_specs = tuple(
            self.keras_layer(backbone, layer, head_dim) for layer in backbone.transformer_layers
        )
        return Spec(
            layers=layer_specs,
            heads=heads,
            key_value_heads=key_value_heads,
            head_dim=head_dim,
            activation="silu",
            causal=True,
            pre_norm=True,
            gated=True,
        )

    def keras_heads(self, backbone: Any) -> tuple[int, int, int]:
        """Returns the number of query heads, the number of key/value heads, and a head's size."""
        heads = backbone.num_query_heads
        head_dim = getattr(backbone, "head_dim", None) or backbone.hidden_dim // heads
        return heads, backbone.num_key_value_heads, head_dim

    def keras_layer(self, backbone: Any, layer: Any, head_dim: int) -> LayerSpec:
        """Returns the RoPE and the sliding window of one of the backbone's layers."""
        return LayerSpec(layers.rope(layer._self_attention_layer.rotary_embedding_layer, head_dim))

    def keras_norm(self, layer: Any) -> Norm:
        """Returns the weights of one of the backbone's norms."""
        return layers.norm(layer)

    def keras_block(self, layer: Any) -> Block:
        """Returns the weights of one of the backbone's layers."""
        qkv, output = layers.attention(layer._self_attention_layer)
        return Block(
            attention_norm=layers.norm(layer._self_attention_layernorm),
            qkv=fused(*qkv),
            output=output,
            mlp_norm=layers.norm(layer._feedforward_layernorm),
            up=layers.linear(layer._feedforward_gate_dense, layer._feedforward_intermediate_dense),
            down=layers.linear(layer._feedforward_output_dense),
        )


def window_by_type(config: Any, index: int) -> int | None:
    """Returns the sliding window of the layer `index`, for a config that lists `layer_types`."""
    return config.sliding_window if config.layer_types[index] == "sliding_attention" else None
