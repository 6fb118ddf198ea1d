"""T5 and Flan-T5: an encoder and a decoder with relative attention biases."""

from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import Architecture, activation, shared_table
from tfexport.models.families.rope import relative_buckets
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import Activation, LayerSpec, Spec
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


def _spec(
    depth: int, heads: int, size: int, function: Activation, causal: bool, **choices: Any
) -> Spec:
    sizes = (LayerSpec(),) * depth, heads, heads, size
    return Spec(*sizes, function, causal, pre_norm=True, attention_scale=1.0, **choices)


class T5(Architecture):
    model_types = ("t5",)
    keras_classes = ("T5Backbone",)
    prefix = r"transformer\."
    encoder_class = "T5EncoderModel"
    is_causal = None
    settings = (
        *("d_model", "d_kv", "d_ff", "num_layers", "num_decoder_layers", "num_heads"),
        *("relative_attention_num_buckets", "relative_attention_max_distance"),
        *("layer_norm_epsilon", "feed_forward_proj", "dense_act_fn", "is_gated_act"),
        "scale_decoder_outputs",
    )
    harmless_settings = ("n_positions",)
    # An encoder's checkpoint may keep the decoder's table. No version has applied this bias.
    spare_tensors = (
        r"lm_head\.weight|decoder\.embed_tokens\.weight"
        r"|.*EncDecAttention\.relative_attention_bias\.weight"
    )

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        encoder = self._stack(config, checkpoint, "encoder", config.num_layers)
        if "T5EncoderModel" in (config.architectures or ()):
            return Model(encoder)
        decoder = self._stack(config, checkpoint, "decoder", config.num_decoder_layers)
        head = checkpoint.tied("lm_head.weight", shared_table(checkpoint))
        return Model(encoder, decoder, Linear(head))

    def _stack(self, config: Any, checkpoint: Checkpoint, side: str, depth: int) -> Stack:
        causal, width, inner = side == "decoder", config.d_model, config.num_heads * config.d_kv
        reach = config.relative_attention_num_buckets, config.relative_attention_max_distance
        spec = _spec(
            *(depth, config.num_heads, config.d_kv, activation(config, "dense_act_fn"), causal),
            gated=config.is_gated_act,
            logit_scale=width**-0.5 if config.scale_decoder_outputs else 1.0,
            relative_buckets=relative_buckets(*reach, causal),
        )

        def norm(name: str) -> Norm:
            return checkpoint.norm(name, "rms", config.layer_norm_epsilon, width, bias=False)

        def attention(at: str) -> list[Linear]:
            qkv = [checkpoint.linear(f"{at}.{x}", inner, width, bias=False) for x in "qkv"]
            return [*qkv, checkpoint.linear(f"{at}.o", width, inner, bias=False)]

        def block(at: str) -> Block:
            *qkv, output = attention(f"{at}.0.SelfAttention")
            cross, mlp = None, f"{at}.{1 + causal}"
            if causal:
                query, key, value, mixer = attention(f"{at}.1.EncDecAttention")
                cross = CrossAttention(norm(f"{at}.1.layer_norm"), query, fused(key, value), mixer)
            dense, names = f"{mlp}.DenseReluDense", ("wi_0", "wi_1") if spec.gated else ("wi",)
            up = (checkpoint.linear(f"{dense}.{x}", config.d_ff, width, bias=False) for x in names)
            return Block(
                attention_norm=norm(f"{at}.0.layer_norm"),
                qkv=fused(*qkv),
                output=output,
                mlp_norm=norm(f"{mlp}.layer_norm"),
                up=fused(*up),
                down=checkpoint.linear(f"{dense}.wo", width, config.d_ff, bias=False),
                cross=cross,
            )

        bias = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        return Stack(
            spec,
            checkpoint.tied(f"{side}.embed_tokens.weight", shared_table(checkpoint)),
            stacked([block(f"{side}.block.{i}.layer") for i in range(depth)]),
            relative_bias=checkpoint.weight(bias, reach[0], spec.heads),
            final_norm=norm(f"{side}.final_layer_norm"),
        )

    def from_keras(self, backbone: Any) -> Model:
        tokens, head = layers.embedding_and_head(backbone.token_embedding)

        def stack(own: list[Any], final_norm: Any, causal: bool) -> Stack:
            first = own[0].self_attention
            reach = first.relative_attention_buckets, first.relative_attention_max_distance
            function = layers.activation(own[0].input_projector.activation)
            spec = _spec(
                *(len(own), first.num_heads, first.key_value_dim, function, causal),
                gated=backbone.use_gated_activation,
                logit_scale=backbone.hidden_dim**-0.5 if backbone.tie_embedding_weights else 1.0,
                relative_buckets=relative_buckets(*reach, causal),
            )
            return Stack(
                spec,
                tokens,
                stacked([_keras_block(layer) for layer in own]),
                relative_bias=layers.lazy(first.relative_attention_bias),
                final_norm=layers.norm(final_norm),
            )

        encoder = stack(backbone.encoder_transformer_layers, backbone.encoder_layer_norm, False)
        decoder = stack(backbone.decoder_transformer_layers, backbone.decoder_layer_norm, True)
        return Model(encoder, decoder, head)


def _keras_block(layer: Any) -> Block:
    own, cross = layer.self_attention, None
    if layer.is_decoder:
        other = layer.cross_attention
        cross = CrossAttention(
            layers.norm(layer.cross_attention_layer_norm),
            layers.linear(other.query_projector),
            layers.linear(other.key_projector, other.value_projector),
            layers.linear(other.output_projector),
        )
    # KerasHub's `gate_projector` is the half with no activation.
    value = [layer.gate_projector] if layer.use_gated_activation else []
    return Block(
        attention_norm=layers.norm(layer.self_attention_layer_norm),
        qkv=layers.linear(own.query_projector, own.key_projector, own.value_projector),
        output=layers.linear(own.output_projector),
        mlp_norm=layers.norm(layer.layer_norm),
        up=layers.linear(layer.input_projector, *value),
        down=layers.linear(layer.output_projector),
        cross=cross,
    )
