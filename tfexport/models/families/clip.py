"""Reads CLIP's text encoder, which is causal and pre-norm, and has no language-model head."""

from dataclasses import replace
from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import Architecture
from tfexport.models.families.bert import Bert
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import LayerSpec, Spec
from tfexport.models.tuned.weights import Block, Model, Stack, fused, stacked


class Clip(Bert):
    """This family reads the text encoder of CLIP, alone or from a whole model."""

    model_types = ("clip", "clip_text_model")
    keras_classes = ("CLIPBackbone", "CLIPTextEncoder")
    prefix = r"text_model\."
    encoder_class = "CLIPTextModel"
    is_causal = True
    harmless_settings = (
        "projection_dim",
        "logit_scale_init_value",
        "vision_config",
        "vision_config_dict",
        "text_config_dict",
    )
    ignored_tensors = r"visual_projection\.weight|logit_scale"

    layer_name = "encoder.layers"
    qkv_names = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output_name = "self_attn.out_proj"
    attention_norm_name = "layer_norm1"
    up_name = "mlp.fc1"
    down_name = "mlp.fc2"
    mlp_norm_name = "layer_norm2"

    # CLIP has none of BERT's heads. This makes `classifies` and `has_token_heads` false.
    classifier = Architecture.classifier
    masked_lm = Architecture.masked_lm

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        positions_shape = (config.max_position_embeddings, config.hidden_size)
        encoder = Stack(
            replace(self.spec(config), causal=True, pre_norm=True),
            checkpoint.weight("embeddings.token_embedding.weight", None, config.hidden_size),
            self.blocks(config, checkpoint),
            positions=checkpoint.weight("embeddings.position_embedding.weight", *positions_shape),
            final_norm=self.norm(config, checkpoint, "final_layer_norm"),
        )
        return Model(encoder)

    def from_keras(self, backbone: Any) -> Model:
        def block(layer: Any) -> Block:
            qkv, output = layers.attention(layer.attention)
            return Block(
                attention_norm=layers.norm(layer.layer_norm_1),
                qkv=fused(*qkv),
                output=output,
                mlp_norm=layers.norm(layer.layer_norm_2),
                up=layers.linear(layer.dense_1),
                down=layers.linear(layer.dense_2),
            )

        encoder_layers = backbone.encoder_layers
        spec = Spec(
            layers=(LayerSpec(),) * len(encoder_layers),
            heads=backbone.num_heads,
            key_value_heads=backbone.num_heads,
            head_dim=backbone.hidden_dim // backbone.num_heads,
            activation=layers.activation(encoder_layers[0].activation),
            causal=True,
            pre_norm=True,
        )
        encoder = Stack(
            spec,
            layers.lazy(backbone.embedding.token_embedding.embeddings),
            stacked([block(layer) for layer in encoder_layers]),
            positions=layers.lazy(backbone.embedding.position_embedding.position_embeddings),
            final_norm=layers.norm(backbone.layer_norm),
        )
        return Model(encoder)
