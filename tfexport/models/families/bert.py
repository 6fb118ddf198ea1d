"""Reads BERT, and holds the layout that DistilBERT, RoBERTa, MPNet and CLIP share with it."""

from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import (
    Architecture,
    activation,
    default_head_dim,
    labelled_classifier,
    masked_lm_decoder,
    require,
    token_embeddings,
)
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import Activation, LayerSpec, Spec
from tfexport.models.tuned.weights import (
    Block,
    Classifier,
    Dense,
    LazyWeight,
    Model,
    Norm,
    Stack,
    TokenHead,
    fused,
    stacked,
)

_EMBEDDINGS_NAME = "embeddings.word_embeddings.weight"


class Bert(Architecture):
    """This family reads BERT. A subclass that only names things differently sets the names."""

    model_types: tuple[str, ...] = ("bert",)
    keras_classes: tuple[str, ...] = ("BertBackbone",)
    prefix = r"bert\."
    is_causal = False
    settings: tuple[str, ...] = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "hidden_act",
        "layer_norm_eps",
        "type_vocab_size",
    )
    # Some converters wrote `embedding_size`. The shapes of the tensors show whether it is true.
    harmless_settings: tuple[str, ...] = ("embedding_size",)
    # A fine-tuned model often keeps the pooler and the heads of its pretraining.
    ignored_tensors = r"(pooler|cls|lm_head|vocab_(transform|layer_norm|projector))\..*"

    # These settings of the config give the MLP's activation and its width.
    activation_setting = "hidden_act"
    mlp_width_setting = "intermediate_size"

    # The checkpoint names a layer's modules `{layer_name}.{index}.{name}`, with these names.
    layer_name = "encoder.layer"
    qkv_names = ("attention.self.query", "attention.self.key", "attention.self.value")
    output_name = "attention.output.dense"
    attention_norm_name = "attention.output.LayerNorm"
    up_name = "intermediate.dense"
    down_name = "output.dense"
    mlp_norm_name = "output.LayerNorm"

    # Each layer of the sequence classifier has its name in the checkpoint, and its activation.
    classifier_layers: tuple[tuple[str, Activation], ...] = (
        ("pooler.dense", "tanh"),
        ("classifier", "linear"),
    )

    # The masked language model is a dense layer, a norm, and then a decoder to the vocabulary.
    masked_lm_dense_name = "cls.predictions.transform.dense"
    masked_lm_norm_name = "cls.predictions.transform.LayerNorm"
    masked_lm_decoder_name = "cls.predictions.decoder"
    # Transformers ties the decoder's own bias to this one.
    masked_lm_bias_name = "cls.predictions.bias"
    # This follows the dense layer. None stands for the activation of the backbone's MLP.
    masked_lm_activation: Activation | None = None

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        require(config, position_embedding_type="absolute", is_decoder=False)
        head_name = f"{self.masked_lm_decoder_name}.weight"
        positions_shape = (config.max_position_embeddings, config.hidden_size)
        encoder = Stack(
            self.spec(config),
            token_embeddings(config, checkpoint, _EMBEDDINGS_NAME, head_name),
            self.blocks(config, checkpoint),
            positions=checkpoint.weight("embeddings.position_embeddings.weight", *positions_shape),
            segments=self.segment_embeddings(config, checkpoint),
            embedding_norm=self.norm(config, checkpoint, "embeddings.LayerNorm"),
        )
        return Model(encoder)

    def spec(self, config: Any) -> Spec:
        """Returns the config's choices that change the encoder's maths."""
        heads = config.num_attention_heads
        return Spec(
            layers=(LayerSpec(),) * config.num_hidden_layers,
            heads=heads,
            key_value_heads=heads,
            head_dim=default_head_dim(config.hidden_size, heads),
            activation=activation(config, self.activation_setting),
            causal=False,
            pre_norm=False,
        )

    def segment_embeddings(self, config: Any, checkpoint: Checkpoint) -> LazyWeight | None:
        """Returns the token type embeddings `[token types, width]`, if the family has them."""
        return checkpoint.weight(
            "embeddings.token_type_embeddings.weight", config.type_vocab_size, config.hidden_size
        )

    def norm(self, config: Any, checkpoint: Checkpoint, name: str) -> Norm:
        """Returns the layer norm `name`, whose scale and bias are `[width]`."""
        return checkpoint.norm(name, "layer", config.layer_norm_eps, config.hidden_size, bias=True)

    def blocks(self, config: Any, checkpoint: Checkpoint) -> Block:
        """Returns the weights of all layers, each stacked as `[layers, ...]`."""
        width = config.hidden_size
        mlp_width = getattr(config, self.mlp_width_setting)

        def block(path: str) -> Block:
            qkv = (checkpoint.linear(f"{path}.{name}", width, width) for name in self.qkv_names)
            return Block(
                attention_norm=self.norm(config, checkpoint, f"{path}.{self.attention_norm_name}"),
                qkv=fused(*qkv),
                output=checkpoint.linear(f"{path}.{self.output_name}", width, width),
                mlp_norm=self.norm(config, checkpoint, f"{path}.{self.mlp_norm_name}"),
                up=checkpoint.linear(f"{path}.{self.up_name}", mlp_width, width),
                down=checkpoint.linear(f"{path}.{self.down_name}", width, mlp_width),
            )

        return stacked([block(f"{self.layer_name}.{i}") for i in range(config.num_hidden_layers)])

    def classifier(self, config: Any, checkpoint: Checkpoint) -> Classifier:
        dense_layers = [
            Dense(checkpoint.linear(name, None, config.hidden_size), activation_name)
            for name, activation_name in self.classifier_layers
        ]
        return labelled_classifier(config, dense_layers)

    def masked_lm(self, config: Any, checkpoint: Checkpoint) -> TokenHead:
        hidden = Dense(
            checkpoint.linear(self.masked_lm_dense_name, config.hidden_size, config.hidden_size),
            self.masked_lm_activation or activation(config, self.activation_setting),
            self.norm(config, checkpoint, self.masked_lm_norm_name),
        )
        name = self.masked_lm_decoder_name
        bias_names = (f"{name}.bias", self.masked_lm_bias_name)
        decoder = masked_lm_decoder(config, checkpoint, name, _EMBEDDINGS_NAME, bias_names)
        return TokenHead("fill_mask", (hidden, decoder))

    def from_keras(self, backbone: Any) -> Model:
        embeddings = getattr(backbone, "embeddings", backbone)
        segments = getattr(embeddings, "segment_embedding", None)
        tokens = layers.lazy(embeddings.token_embedding.embeddings)
        plain = layers.transformer_stack(backbone.transformer_layers, tokens, causal=False)
        encoder = plain._replace(
            positions=layers.lazy(embeddings.position_embedding.position_embeddings),
            segments=layers.lazy(segments.embeddings) if segments else None,
            embedding_norm=layers.norm(backbone.embeddings_layer_norm),
        )
        return Model(encoder)
