"""Reads BART, a post-norm encoder and decoder with learned positions, and its classifier."""

from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import (
    Architecture,
    activation,
    default_head_dim,
    labelled_classifier,
    require,
    shared_embeddings_name,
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

# BART never uses this many rows at the start of its position embeddings.
_SKIPPED_POSITIONS = 2
# BART's config has no setting for this, so its norms have PyTorch's default.
_LAYER_NORM_EPSILON = 1e-5


class Bart(Architecture):
    """This family reads BART, for generation or for sequence classification."""

    model_types = ("bart",)
    keras_classes = ("BartBackbone",)
    is_causal = None
    settings = (
        "d_model",
        "activation_function",
        "scale_embedding",
        "normalize_before",
        "encoder_layers",
        "encoder_attention_heads",
        "encoder_ffn_dim",
        "decoder_layers",
        "decoder_attention_heads",
        "decoder_ffn_dim",
    )
    # Early configs have these. All but the last describe layers whose tensors would show.
    harmless_settings = (
        "add_bias_logits",
        "add_final_layer_norm",
        "normalize_embedding",
        "num_hidden_layers",
        "static_position_embeddings",
        "extra_pos_embeddings",
        "force_bos_token_to_be_generated",
    )
    ignored_tensors = r"(encoder|decoder)\.version|lm_head\.weight|final_logits_bias"

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        require(config, normalize_before=False)
        encoder = self._stack(config, checkpoint, "encoder")
        decoder = self._stack(config, checkpoint, "decoder")
        if "BartForSequenceClassification" in (config.architectures or ()):
            return Model(encoder, decoder)
        kernel = checkpoint.tied_weight(
            "lm_head.weight", shared_embeddings_name(checkpoint), config.tie_word_embeddings
        )
        # This is stored as `[1, vocabulary]`. One that is all zeros is left out of the graph.
        bias = checkpoint.get("final_logits_bias")
        bias = bias.map(lambda rows: rows[0]) if bias and bias.numpy().any() else None
        return Model(encoder, decoder, Linear(kernel, bias))

    def _stack(self, config: Any, checkpoint: Checkpoint, side: str) -> Stack:
        """Returns the stack that `side` names, which is "encoder" or "decoder"."""
        num_layers = getattr(config, f"{side}_layers")
        heads = getattr(config, f"{side}_attention_heads")
        mlp_width = getattr(config, f"{side}_ffn_dim")
        width = config.d_model
        spec = Spec(
            layers=(LayerSpec(),) * num_layers,
            heads=heads,
            key_value_heads=heads,
            head_dim=default_head_dim(width, heads),
            activation=activation(config, "activation_function"),
            causal=side == "decoder",
            pre_norm=False,
            embedding_scale=width**0.5 if config.scale_embedding else 1.0,
        )

        def norm(name: str) -> Norm:
            return checkpoint.norm(name, "layer", _LAYER_NORM_EPSILON, width, bias=True)

        def projections(path: str) -> list[Linear]:
            names = ("q_proj", "k_proj", "v_proj", "out_proj")
            return [checkpoint.linear(f"{path}.{name}", width, width) for name in names]

        def cross_attention(path: str) -> CrossAttention:
            query, key, value, output = projections(f"{path}.encoder_attn")
            output_norm = norm(f"{path}.encoder_attn_layer_norm")
            return CrossAttention(output_norm, query, fused(key, value), output)

        def block(path: str) -> Block:
            *qkv, output = projections(f"{path}.self_attn")
            cross = cross_attention(path) if side == "decoder" else None
            return Block(
                attention_norm=norm(f"{path}.self_attn_layer_norm"),
                qkv=fused(*qkv),
                output=output,
                mlp_norm=norm(f"{path}.final_layer_norm"),
                up=checkpoint.linear(f"{path}.fc1", mlp_width, width),
                down=checkpoint.linear(f"{path}.fc2", width, mlp_width),
                cross=cross,
            )

        shared_name = shared_embeddings_name(checkpoint)
        num_positions = config.max_position_embeddings + _SKIPPED_POSITIONS
        positions = checkpoint.weight(f"{side}.embed_positions.weight", num_positions, width)
        tokens = checkpoint.tied_weight(
            f"{side}.embed_tokens.weight", shared_name, config.tie_word_embeddings
        )
        return Stack(
            spec,
            tokens,
            stacked([block(f"{side}.layers.{i}") for i in range(num_layers)]),
            positions=positions.map(lambda rows: rows[_SKIPPED_POSITIONS:]),
            embedding_norm=norm(f"{side}.layernorm_embedding"),
        )

    def classifier(self, config: Any, checkpoint: Checkpoint) -> Classifier:
        hidden = checkpoint.linear("classification_head.dense", None, config.d_model)
        output = checkpoint.linear("classification_head.out_proj", None, config.d_model)
        head = labelled_classifier(config, [Dense(hidden, "tanh"), Dense(output)])
        # BART reads the state of the last end token, and its input template puts one last.
        return head._replace(pooling="lasttoken", decoder_start_id=config.decoder_start_token_id)

    def from_keras(self, backbone: Any) -> Model:
        tokens, head = layers.embedding_and_head(backbone.token_embedding)

        def stack(side: str) -> Stack:
            transformer_layers = getattr(backbone, f"{side}_transformer_layers")
            positions = getattr(backbone, f"{side}_position_embedding")
            norm = getattr(backbone, f"{side}_embeddings_layer_norm")
            plain = layers.transformer_stack(transformer_layers, tokens, causal=side == "decoder")
            return plain._replace(
                positions=layers.lazy(positions.position_embeddings),
                embedding_norm=layers.norm(norm),
            )

        return Model(stack("encoder"), stack("decoder"), head)
