"""Reads ModernBERT and its heads."""

from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import (
    Architecture,
    activation,
    default_head_dim,
    labelled_classifier,
    masked_lm_decoder,
    token_embeddings,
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

_EMBEDDINGS_NAME = "embeddings.tok_embeddings.weight"


def _norm(config: Any, checkpoint: Checkpoint, name: str) -> Norm:
    return checkpoint.norm(name, "layer", config.norm_eps, config.hidden_size, config.norm_bias)


def _layer_spec(config: Any, layer_type: str, head_dim: int) -> LayerSpec:
    # A local layer sees half of `local_attention` to each side, and a window's bound is exclusive.
    window = config.local_attention // 2 + 1 if layer_type == "sliding_attention" else None
    return LayerSpec(rope(config, head_dim, layer_type), window)


def _block(config: Any, checkpoint: Checkpoint, index: int) -> Block:
    path = f"layers.{index}"
    width = config.hidden_size
    mlp_width = config.intermediate_size
    # The first layer has no attention norm, so another norm fills its place in the stack.
    attention_norm_name = "mlp_norm" if index == 0 else "attn_norm"
    return Block(
        attention_norm=_norm(config, checkpoint, f"{path}.{attention_norm_name}"),
        qkv=checkpoint.linear(f"{path}.attn.Wqkv", 3 * width, width, config.attention_bias),
        output=checkpoint.linear(f"{path}.attn.Wo", width, width, config.attention_bias),
        mlp_norm=_norm(config, checkpoint, f"{path}.mlp_norm"),
        up=checkpoint.linear(f"{path}.mlp.Wi", 2 * mlp_width, width, config.mlp_bias),
        down=checkpoint.linear(f"{path}.mlp.Wo", width, mlp_width, config.mlp_bias),
    )


class ModernBert(Architecture):
    """ModernBERT is pre-norm, with RoPE, a gated MLP, and local layers between the global ones."""

    model_types = ("modernbert",)
    qa_outputs_name = "classifier"
    is_causal = False
    settings = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "hidden_activation",
        "norm_eps",
        "norm_bias",
        "attention_bias",
        "mlp_bias",
        "local_attention",
        "layer_types",
        "global_attn_every_n_layers",
        "rope_parameters",
        "classifier_pooling",
        "classifier_bias",
        "classifier_activation",
        "decoder_bias",
    )
    harmless_settings = (
        "deterministic_flash_attn",
        "reference_compile",
        "repad_logits_with_grad",
        "sparse_prediction",
        "sparse_pred_ignore_index",
        # The published configs have these two, which ModernBERT's code has never read.
        "layer_norm_eps",
        "position_embedding_type",
    )
    # A fine-tuned model may keep the head of its pretraining.
    ignored_tensors = r"(head|decoder)\..*"

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        heads = config.num_attention_heads
        head_dim = default_head_dim(config.hidden_size, heads)
        spec = Spec(
            layers=tuple(_layer_spec(config, kind, head_dim) for kind in config.layer_types),
            heads=heads,
            key_value_heads=heads,
            head_dim=head_dim,
            activation=activation(config, "hidden_activation"),
            causal=False,
            pre_norm=True,
            gated=True,
            skips_first_norm=True,
        )
        encoder = Stack(
            spec,
            token_embeddings(config, checkpoint, _EMBEDDINGS_NAME, "decoder.weight"),
            stacked([_block(config, checkpoint, i) for i in range(config.num_hidden_layers)]),
            embedding_norm=_norm(config, checkpoint, "embeddings.norm"),
            final_norm=_norm(config, checkpoint, "final_norm"),
        )
        return Model(encoder)

    def head_hidden_layers(self, config: Any, checkpoint: Checkpoint) -> tuple[Dense, ...]:
        """Returns the one hidden layer with which each of ModernBERT's heads starts."""
        width = config.hidden_size
        hidden = Dense(
            checkpoint.linear("head.dense", width, width, config.classifier_bias),
            activation(config, "classifier_activation"),
            _norm(config, checkpoint, "head.norm"),
        )
        return (hidden,)

    def classifier(self, config: Any, checkpoint: Checkpoint) -> Classifier:
        output = Dense(checkpoint.linear("classifier", None, config.hidden_size))
        head = labelled_classifier(config, (*self.head_hidden_layers(config, checkpoint), output))
        return head._replace(pooling=config.classifier_pooling)

    def masked_lm(self, config: Any, checkpoint: Checkpoint) -> TokenHead:
        bias_names = ["decoder.bias"] if config.decoder_bias else []
        decoder = masked_lm_decoder(config, checkpoint, "decoder", _EMBEDDINGS_NAME, bias_names)
        return TokenHead("fill_mask", (*self.head_hidden_layers(config, checkpoint), decoder))
