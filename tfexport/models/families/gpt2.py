"""Reads GPT-2."""

from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import (
    Architecture,
    activation,
    default_head_dim,
    lm_head,
    require,
    token_embeddings,
)
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import LayerSpec, Spec
from tfexport.models.tuned.weights import Block, Linear, Model, Norm, Stack, stacked

# The MLP is this many times as wide as the model, unless the config has `n_inner`.
_DEFAULT_MLP_RATIO = 4


class GPT2(Architecture):
    """GPT-2 is a pre-norm decoder with learned positions."""

    model_types = ("gpt2",)
    keras_classes = ("GPT2Backbone",)
    prefix = r"transformer\."
    settings = (
        "n_embd",
        "n_head",
        "n_inner",
        "n_layer",
        "n_positions",
        "activation_function",
        "layer_norm_epsilon",
        "scale_attn_weights",
        "scale_attn_by_inverse_layer_idx",
    )
    harmless_settings = ("reorder_and_upcast_attn", "n_special", "predict_special_tokens")
    # Older checkpoints stored the causal mask.
    ignored_tensors = r"lm_head\.weight|h\.\d+\.attn\.bias"

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        require(config, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
        width = config.n_embd
        mlp_width = config.n_inner or _DEFAULT_MLP_RATIO * width
        spec = Spec(
            layers=(LayerSpec(),) * config.n_layer,
            heads=config.n_head,
            key_value_heads=config.n_head,
            head_dim=default_head_dim(width, config.n_head),
            activation=activation(config, "activation_function"),
            causal=True,
            pre_norm=True,
            attention_scale=None if config.scale_attn_weights else 1.0,
        )

        def norm(name: str) -> Norm:
            return checkpoint.norm(name, "layer", config.layer_norm_epsilon, width, bias=True)

        def conv1d(name: str, outputs: int, inputs: int) -> Linear:
            return checkpoint.linear(name, outputs, inputs, conv1d=True)

        def block(path: str) -> Block:
            return Block(
                attention_norm=norm(f"{path}.ln_1"),
                qkv=conv1d(f"{path}.attn.c_attn", 3 * width, width),
                output=conv1d(f"{path}.attn.c_proj", width, width),
                mlp_norm=norm(f"{path}.ln_2"),
                up=conv1d(f"{path}.mlp.c_fc", mlp_width, width),
                down=conv1d(f"{path}.mlp.c_proj", width, mlp_width),
            )

        decoder = Stack(
            spec,
            token_embeddings(config, checkpoint, "wte.weight", "lm_head.weight"),
            stacked([block(f"h.{i}") for i in range(config.n_layer)]),
            positions=checkpoint.weight("wpe.weight", config.n_positions, width),
            final_norm=norm("ln_f"),
        )
        return Model(decoder=decoder, lm_head=lm_head(config, checkpoint, "wte.weight"))

    def from_keras(self, backbone: Any) -> Model:
        tokens, head = layers.embedding_and_head(backbone.token_embedding)
        plain = layers.transformer_stack(backbone.transformer_layers, tokens, causal=True)
        decoder = plain._replace(
            positions=layers.lazy(backbone.position_embedding.position_embeddings),
            final_norm=layers.norm(backbone.layer_norm),
        )
        return Model(decoder=decoder, lm_head=head)
