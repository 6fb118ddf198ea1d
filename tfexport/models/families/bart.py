"""BART: a post-norm encoder and decoder with learned positions, and its classifier."""

from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import (
    Architecture,
    activation,
    head_dim,
    labelled,
    require,
    shared_table,
)
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import LayerSpec, Spec
from tfexport.models.tuned.weights import (
    Block,
    Classifier,
    CrossAttention,
    Dense,
    Linear,
    Model,
    Norm,
    Stack,
    fused,
    stacked,
)

# The first rows of a table of positions are never used.
_SKIPPED_POSITIONS = 2


class Bart(Architecture):
    model_types = ("bart",)
    keras_classes = ("BartBackbone",)
    is_causal = None
    settings = (
        *("d_model", "activation_function", "scale_embedding", "normalize_before"),
        *("encoder_layers", "encoder_attention_heads", "encoder_ffn_dim"),
        *("decoder_layers", "decoder_attention_heads", "decoder_ffn_dim"),
    )
    # Early configs have these. All but the last describe layers whose tensors would show.
    harmless_settings = (
        *("add_bias_logits", "add_final_layer_norm", "normalize_embedding", "num_hidden_layers"),
        *("static_position_embeddings", "extra_pos_embeddings", "force_bos_token_to_be_generated"),
    )
    spare_tensors = r"(encoder|decoder)\.version|lm_head\.weight|final_logits_bias"

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        require(config, normalize_before=False)
        encoder, decoder = (self._stack(config, checkpoint, s) for s in ("encoder", "decoder"))
        if "BartForSequenceClassification" in (config.architectures or ()):
            return Model(encoder, decoder)
        head = checkpoint.tied(
            "lm_head.weight", shared_table(checkpoint), config.tie_word_embeddings
        )
        bias = checkpoint.get("final_logits_bias")
        bias = bias.map(lambda row: row[0]) if bias and bias.numpy().any() else None
        return Model(encoder, decoder, Linear(head, bias))

    def _stack(self, config: Any, checkpoint: Checkpoint, side: str) -> Stack:
        settings = ("layers", "attention_heads", "ffn_dim")
        depth, heads, inner = (getattr(config, f"{side}_{name}") for name in settings)
        width = config.d_model
        spec = Spec(
            layers=(LayerSpec(),) * depth,
            heads=heads,
            key_value_heads=heads,
            head_dim=head_dim(width, heads),
            activation=activation(config, "activation_function"),
            causal=side == "decoder",
            pre_norm=False,
            embedding_scale=width**0.5 if config.scale_embedding else 1.0,
        )

        def norm(name: str) -> Norm:
            return checkpoint.norm(name, "layer", 1e-5, width, bias=True)

        def attention(at: str) -> list[Linear]:
            return [
                checkpoint.linear(f"{at}.{x}_proj", width, width) for x in ("q", "k", "v", "out")
            ]

        def block(at: str) -> Block:
            (*qkv, output), cross = attention(f"{at}.self_attn"), None
            if spec.causal:
                query, key, value, mixer = attention(f"{at}.encoder_attn")
                after = norm(f"{at}.encoder_attn_layer_norm")
                cross = CrossAttention(after, query, fused(key, value), mixer)
            return Block(
                attention_norm=norm(f"{at}.self_attn_layer_norm"),
                qkv=fused(*qkv),
                output=output,
                mlp_norm=norm(f"{at}.final_layer_norm"),
                up=checkpoint.linear(f"{at}.fc1", inner, width),
                down=checkpoint.linear(f"{at}.fc2", width, inner),
                cross=cross,
            )

        table, is_tied = shared_table(checkpoint), config.tie_word_embeddings
        length = config.max_position_embeddings + _SKIPPED_POSITIONS
        positions = checkpoint.weight(f"{side}.embed_positions.weight", length, width)
        return Stack(
            spec,
            checkpoint.tied(f"{side}.embed_tokens.weight", table, is_tied),
            stacked([block(f"{side}.layers.{i}") for i in range(depth)]),
            positions=positions.map(lambda rows: rows[_SKIPPED_POSITIONS:]),
            embedding_norm=norm(f"{side}.layernorm_embedding"),
        )

    def classifier(self, config: Any, checkpoint: Checkpoint) -> Classifier:
        hidden, last = (
            checkpoint.linear(f"classification_head.{name}", None, config.d_model)
            for name in ("dense", "out_proj")
        )
        # It reads the state of the last end token, which is what a framed text ends in.
        options = {"pooling": "lasttoken", "decoder_start_id": config.decoder_start_token_id}
        return labelled(config, [Dense(hidden, "tanh"), Dense(last)], **options)

    def from_keras(self, backbone: Any) -> Model:
        tokens, head = layers.embedding_and_head(backbone.token_embedding)

        def stack(side: str) -> Stack:
            names = ("transformer_layers", "position_embedding", "embeddings_layer_norm")
            own, positions, norm = (getattr(backbone, f"{side}_{name}") for name in names)
            return layers.stock_stack(own, tokens, causal=side == "decoder")._replace(
                positions=layers.lazy(positions.position_embeddings),
                embedding_norm=layers.norm(norm),
            )

        return Model(stack("encoder"), stack("decoder"), head)

    def converter_config(self, config: Any) -> dict[str, Any]:
        return config.to_dict() | {"num_hidden_layers": config.encoder_layers}
