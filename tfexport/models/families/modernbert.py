"""ModernBERT: pre-norm, RoPE, a gated MLP, and local layers between the global ones."""

from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import (
    Architecture,
    activation,
    head_dim,
    labelled,
    token_table,
    vocabulary_layer,
)
from tfexport.models.families.rope import rope
from tfexport.models.tuned.spec import LayerSpec, Spec
from tfexport.models.tuned.weights import (
    Block,
    Classifier,
    Dense,
    Model,
    Norm,
    Stack,
    TokenHead,
    stacked,
)

_TABLE = "embeddings.tok_embeddings.weight"


def _norm(config: Any, checkpoint: Checkpoint, name: str) -> Norm:
    return checkpoint.norm(name, "layer", config.norm_eps, config.hidden_size, config.norm_bias)


class ModernBert(Architecture):
    model_types = ("modernbert",)
    answer_name = "classifier"
    is_causal = False
    settings = (
        *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
        *("hidden_activation", "norm_eps", "norm_bias", "attention_bias", "mlp_bias"),
        *("local_attention", "layer_types", "global_attn_every_n_layers", "rope_parameters"),
        *("classifier_pooling", "classifier_bias", "classifier_activation", "decoder_bias"),
    )
    # The published configs have the last two, which its code has never read.
    harmless_settings = (
        *("deterministic_flash_attn", "reference_compile", "repad_logits_with_grad"),
        *("sparse_prediction", "sparse_pred_ignore_index"),
        *("layer_norm_eps", "position_embedding_type"),
    )
    # A fine-tuned model may keep the head of its pretraining.
    spare_tensors = r"(head|decoder)\..*"

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        width, inner, heads = (
            config.hidden_size,
            config.intermediate_size,
            config.num_attention_heads,
        )
        size, windows = (
            head_dim(width, heads),
            {"sliding_attention": config.local_attention // 2 + 1},
        )
        spec = Spec(
            layers=tuple(
                LayerSpec(rope(config, size, t), windows.get(t)) for t in config.layer_types
            ),
            heads=heads,
            key_value_heads=heads,
            head_dim=size,
            activation=activation(config, "hidden_activation"),
            causal=False,
            pre_norm=True,
            gated=True,
            skips_first_norm=True,
        )

        def block(index: int) -> Block:
            at, linear = f"layers.{index}", checkpoint.linear
            return Block(
                # The first layer has none, so another norm fills its place in the stack.
                attention_norm=_norm(config, checkpoint, f"{at}.{'attn' if index else 'mlp'}_norm"),
                qkv=linear(f"{at}.attn.Wqkv", 3 * width, width, config.attention_bias),
                output=linear(f"{at}.attn.Wo", width, width, config.attention_bias),
                mlp_norm=_norm(config, checkpoint, f"{at}.mlp_norm"),
                up=linear(f"{at}.mlp.Wi", 2 * inner, width, config.mlp_bias),
                down=linear(f"{at}.mlp.Wo", width, inner, config.mlp_bias),
            )

        encoder = Stack(
            spec,
            token_table(config, checkpoint, _TABLE, "decoder.weight"),
            stacked([block(index) for index in range(config.num_hidden_layers)]),
            embedding_norm=_norm(config, checkpoint, "embeddings.norm"),
            final_norm=_norm(config, checkpoint, "final_norm"),
        )
        return Model(encoder)

    def token_layers(self, config: Any, checkpoint: Checkpoint) -> tuple[Dense, ...]:
        width = config.hidden_size
        linear = checkpoint.linear("head.dense", width, width, config.classifier_bias)
        function = activation(config, "classifier_activation")
        return (Dense(linear, function, _norm(config, checkpoint, "head.norm")),)

    def classifier(self, config: Any, checkpoint: Checkpoint) -> Classifier:
        last = Dense(checkpoint.linear("classifier", None, config.hidden_size))
        layers = *self.token_layers(config, checkpoint), last
        return labelled(config, layers, pooling=config.classifier_pooling)

    def masked_lm(self, config: Any, checkpoint: Checkpoint) -> TokenHead:
        biases = ["decoder.bias"] * config.decoder_bias
        last = vocabulary_layer(config, checkpoint, "decoder", _TABLE, *biases)
        return TokenHead("fill_mask", (*self.token_layers(config, checkpoint), last))
