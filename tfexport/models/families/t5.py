"""Reads T5 and Flan-T5."""

from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import Architecture, activation, shared_embeddings_name
from tfexport.models.families.rope import relative_buckets
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import LayerSpec, Spec
from tfexport.models.tuned.weights import (
    Block,
    CrossAttention,
    Linear,
    Model,
    Norm,
    Stack,
    fused,
    stacked,
)

# T5 does not divide its attention scores by the square root of a head's size.
_ATTENTION_SCALE = 1.0


class T5(Architecture):
    """T5 is a pre-norm encoder and decoder, with relative attention biases for its positions."""

    model_types = ("t5",)
    keras_classes = ("T5Backbone",)
    prefix = r"transformer\."
    encoder_class = "T5EncoderModel"
    is_causal = None
    settings = (
        "d_model",
        "d_kv",
        "d_ff",
        "num_layers",
        "num_decoder_layers",
        "num_heads",
        "relative_attention_num_buckets",
        "relative_attention_max_distance",
        "layer_norm_epsilon",
        "feed_forward_proj",
        "dense_act_fn",
        "is_gated_act",
        "scale_decoder_outputs",
    )
    harmless_settings = ("n_positions",)
    # An encoder's checkpoint may keep the decoder's embeddings. No version of Transformers has
    # applied a relative bias in cross-attention.
    ignored_tensors = (
        r"lm_head\.weight|decoder\.embed_tokens\.weight"
        r"|.*EncDecAttention\.relative_attention_bias\.weight"
    )

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        encoder = self._stack(config, checkpoint, "encoder", config.num_layers)
        if "T5EncoderModel" in (config.architectures or ()):
            return Model(encoder)
        decoder = self._stack(config, checkpoint, "decoder", config.num_decoder_layers)
        kernel = checkpoint.tied_weight("lm_head.weight", shared_embeddings_name(checkpoint))
        return Model(encoder, decoder, Linear(kernel))

    def _stack(self, config: Any, checkpoint: Checkpoint, side: str, num_layers: int) -> Stack:
        """Returns the stack that `side` names, which is "encoder" or "decoder"."""
        is_decoder = side == "decoder"
        width = config.d_model
        attention_width = config.num_heads * config.d_kv
        num_buckets = config.relative_attention_num_buckets
        max_distance = config.relative_attention_max_distance
        spec = Spec(
            layers=(LayerSpec(),) * num_layers,
            heads=config.num_heads,
            key_value_heads=config.num_heads,
            head_dim=config.d_kv,
            activation=activation(config, "dense_act_fn"),
            causal=is_decoder,
            pre_norm=True,
            gated=config.is_gated_act,
            attention_scale=_ATTENTION_SCALE,
            logit_scale=width**-0.5 if config.scale_decoder_outputs else 1.0,
            relative_buckets=relative_buckets(num_buckets, max_distance, causal=is_decoder),
        )

        def norm(name: str) -> Norm:
            return checkpoint.norm(name, "rms", config.layer_norm_epsilon, width, bias=False)

        def linear(name: str, outputs: int, inputs: int) -> Linear:
            return checkpoint.linear(name, outputs, inputs, bias=False)

        def projections(path: str) -> list[Linear]:
            qkv = [linear(f"{path}.{name}", attention_width, width) for name in ("q", "k", "v")]
            return [*qkv, linear(f"{path}.o", width, attention_width)]

        def cross_attention(path: str) -> CrossAttention:
            query, key, value, output = projections(f"{path}.EncDecAttention")
            return CrossAttention(norm(f"{path}.layer_norm"), query, fused(key, value), output)

        def block(path: str) -> Block:
            # A block numbers its parts: self-attention, cross-attention in a decoder, and the MLP.
            *qkv, output = projections(f"{path}.0.SelfAttention")
            cross = cross_attention(f"{path}.1") if is_decoder else None
            mlp_path = f"{path}.2" if is_decoder else f"{path}.1"
            dense_path = f"{mlp_path}.DenseReluDense"
            up_names = ("wi_0", "wi_1") if spec.gated else ("wi",)
            up = (linear(f"{dense_path}.{name}", config.d_ff, width) for name in up_names)
            return Block(
                attention_norm=norm(f"{path}.0.layer_norm"),
                qkv=fused(*qkv),
                output=output,
                mlp_norm=norm(f"{mlp_path}.layer_norm"),
                up=fused(*up),
                down=linear(f"{dense_path}.wo", width, config.d_ff),
                cross=cross,
            )

        shared_name = shared_embeddings_name(checkpoint)
        # The first layer holds the relative bias of all.
        bias_name = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        return Stack(
            spec,
            checkpoint.tied_weight(f"{side}.embed_tokens.weight", shared_name),
            stacked([block(f"{side}.block.{i}.layer") for i in range(num_layers)]),
            relative_bias=checkpoint.weight(bias_name, num_buckets, spec.heads),
            final_norm=norm(f"{side}.final_layer_norm"),
        )

    def from_keras(self, backbone: Any) -> Model:
        tokens, head = layers.embedding_and_head(backbone.token_embedding)

        def stack(side: str) -> Stack:
            is_decoder = side == "decoder"
            transformer_layers = getattr(backbone, f"{side}_transformer_layers")
            attention = transformer_layers[0].self_attention
            num_buckets = attention.relative_attention_buckets
            max_distance = attention.relative_attention_max_distance
            spec = Spec(
                layers=(LayerSpec(),) * len(transformer_layers),
                heads=attention.num_heads,
                key_value_heads=attention.num_heads,
                head_dim=attention.key_value_dim,
                activation=layers.activation(transformer_layers[0].input_projector.activation),
                causal=is_decoder,
                pre_norm=True,
                gated=backbone.use_gated_activation,
                attention_scale=_ATTENTION_SCALE,
                logit_scale=backbone.hidden_dim**-0.5 if backbone.tie_embedding_weights else 1.0,
                relative_buckets=relative_buckets(num_buckets, max_distance, causal=is_decoder),
            )
            return Stack(
                spec,
                tokens,
                stacked([_keras_block(layer) for layer in transformer_layers]),
                relative_bias=layers.lazy(attention.relative_attention_bias),
                final_norm=layers.norm(getattr(backbone, f"{side}_layer_norm")),
            )

        return Model(stack("encoder"), stack("decoder"), head)


def _keras_block(layer: Any) -> Block:
    """Returns the weights of one layer of KerasHub's encoder or decoder."""
    cross = None
    if layer.is_decoder:
        cross_attention = layer.cross_attention
        cross = CrossAttention(
            layers.norm(layer.cross_attention_layer_norm),
            layers.linear(cross_attention.query_projector),
            layers.linear(cross_attention.key_projector, cross_attention.value_projector),
            layers.linear(cross_attention.output_projector),
        )
    up_projectors = [layer.input_projector]
    if layer.use_gated_activation:
        # Despite its name, KerasHub's `gate_projector` is the half with no activation.
        up_projectors.append(layer.gate_projector)
    attention = layer.self_attention
    qkv = (attention.query_projector, attention.key_projector, attention.value_projector)
    return Block(
        attention_norm=layers.norm(layer.self_attention_layer_norm),
        qkv=layers.linear(*qkv),
        output=layers.linear(attention.output_projector),
        mlp_norm=layers.norm(layer.layer_norm),
        up=layers.linear(*up_projectors),
        down=layers.linear(layer.output_projector),
        cross=cross,
    )
