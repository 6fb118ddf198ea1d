"""GPT-2."""

from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import (
    Architecture,
    activation,
    head_dim,
    lm_head,
    require,
    token_table,
)
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import LayerSpec, Spec
from tfexport.models.tuned.weights import Block, Model, Norm, Stack, stacked


class GPT2(Architecture):
    model_types = ("gpt2",)
    keras_classes = ("GPT2Backbone",)
    prefix = r"transformer\."
    settings = (
        *("n_embd", "n_head", "n_inner", "n_layer", "n_positions", "activation_function"),
        *("layer_norm_epsilon", "scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
    )
    harmless_settings = ("reorder_and_upcast_attn", "n_special", "predict_special_tokens")
    # Older checkpoints stored the causal mask.
    spare_tensors = r"lm_head\.weight|h\.\d+\.attn\.bias"

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        require(config, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
        width, heads, inner = config.n_embd, config.n_head, config.n_inner or 4 * config.n_embd
        spec = Spec(
            layers=(LayerSpec(),) * config.n_layer,
            heads=heads,
            key_value_heads=heads,
            head_dim=head_dim(width, heads),
            activation=activation(config, "activation_function"),
            causal=True,
            pre_norm=True,
            attention_scale=None if config.scale_attn_weights else 1.0,
        )

        def norm(name: str) -> Norm:
            return checkpoint.norm(name, "layer", config.layer_norm_epsilon, width, bias=True)

        def block(at: str) -> Block:
            return Block(
                attention_norm=norm(f"{at}.ln_1"),
                qkv=checkpoint.linear(f"{at}.attn.c_attn", 3 * width, width, conv1d=True),
                output=checkpoint.linear(f"{at}.attn.c_proj", width, width, conv1d=True),
                mlp_norm=norm(f"{at}.ln_2"),
                up=checkpoint.linear(f"{at}.mlp.c_fc", inner, width, conv1d=True),
                down=checkpoint.linear(f"{at}.mlp.c_proj", width, inner, conv1d=True),
            )

        decoder = Stack(
            spec,
            token_table(config, checkpoint, "wte.weight", "lm_head.weight"),
            stacked([block(f"h.{i}") for i in range(config.n_layer)]),
            positions=checkpoint.weight("wpe.weight", config.n_positions, width),
            final_norm=norm("ln_f"),
        )
        return Model(decoder=decoder, lm_head=lm_head(config, checkpoint, "wte.weight"))

    def from_keras(self, backbone: Any) -> Model:
        tokens, head = layers.embedding_and_head(backbone.token_embedding)
        decoder = layers.stock_stack(backbone.transformer_layers, tokens, causal=True)._replace(
            positions=layers.lazy(backbone.position_embedding.position_embeddings),
            final_norm=layers.norm(backbone.layer_norm),
        )
        return Model(decoder=decoder, lm_head=head)
