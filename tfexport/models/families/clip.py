"""CLIP's text encoder: causal and pre-norm, with no language-model head."""

from dataclasses import replace
from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import Architecture
from tfexport.models.families.bert import Bert
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import LayerSpec, Spec
from tfexport.models.tuned.weights import Block, Model, Stack, fused, stacked


class Clip(Bert):
    model_types = ("clip", "clip_text_model")
    keras_classes = ("CLIPBackbone", "CLIPTextEncoder")
    prefix = r"text_model\."
    encoder_class = "CLIPTextModel"
    layer_name = "encoder.layers"
    qkv_names = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output_name, attention_norm_name = "self_attn.out_proj", "layer_norm1"
    up_name, down_name, mlp_norm_name = "mlp.fc1", "mlp.fc2", "layer_norm2"
    is_causal = True
    harmless_settings = (
        *("projection_dim", "logit_scale_init_value"),
        *("vision_config", "vision_config_dict", "text_config_dict"),
    )
    spare_tensors = r"visual_projection\.weight|logit_scale"
    classifier, masked_lm = Architecture.classifier, Architecture.masked_lm

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        width, window = config.hidden_size, config.max_position_embeddings
        encoder = Stack(
            replace(self.spec(config), causal=True, pre_norm=True),
            checkpoint.weight("embeddings.token_embedding.weight", None, width),
            self.blocks(config, checkpoint),
            positions=checkpoint.weight("embeddings.position_embedding.weight", window, width),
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

        own, heads, tables = backbone.encoder_layers, backbone.num_heads, backbone.embedding
        sizes = heads, heads, backbone.hidden_dim // heads
        activation = layers.activation(own[0].activation)
        encoder = Stack(
            Spec((LayerSpec(),) * len(own), *sizes, activation, causal=True, pre_norm=True),
            layers.lazy(tables.token_embedding.embeddings),
            stacked([block(layer) for layer in own]),
            positions=layers.lazy(tables.position_embedding.position_embeddings),
            final_norm=layers.norm(backbone.layer_norm),
        )
        return Model(encoder)
