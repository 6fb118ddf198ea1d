"""BERT, and the layout that DistilBERT and RoBERTa share with it."""

from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import (
    Architecture,
    activation,
    head_dim,
    labelled,
    require,
    token_table,
    vocabulary_layer,
)
from tfexport.models.kerashub import layers
from tfexport.models.tuned.spec import Activation, LayerSpec, Spec
from tfexport.models.tuned.weights import (
    Block,
    Classifier,
    Dense,
    Model,
    Norm,
    Stack,
    TokenHead,
    fused,
    stacked,
)

_TABLE = "embeddings.word_embeddings.weight"


class Bert(Architecture):
    model_types: tuple[str, ...] = ("bert",)
    keras_classes: tuple[str, ...] = ("BertBackbone",)
    prefix = r"bert\."
    is_causal = False
    settings: tuple[str, ...] = (
        *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
        *("hidden_act", "layer_norm_eps", "type_vocab_size"),
    )
    # Some converters wrote `embedding_size`. The shapes of the tensors show whether it is true.
    harmless_settings: tuple[str, ...] = ("embedding_size",)
    # A fine-tuned model often keeps the pooler and the heads of its pretraining.
    spare_tensors = r"(pooler|cls|lm_head|vocab_(transform|layer_norm|projector))\..*"
    activation_setting, inner_setting = "hidden_act", "intermediate_size"
    layer_name = "encoder.layer"
    qkv_names = ("attention.self.query", "attention.self.key", "attention.self.value")
    output_name, attention_norm_name = "attention.output.dense", "attention.output.LayerNorm"
    up_name, down_name, mlp_norm_name = "intermediate.dense", "output.dense", "output.LayerNorm"
    head: tuple[tuple[str, Activation], ...] = (("pooler.dense", "tanh"), ("classifier", "linear"))
    masked_lm_name = "cls.predictions.transform.dense"
    masked_lm_norm_name = "cls.predictions.transform.LayerNorm"
    # Transformers ties the last layer's own bias to this one.
    decoder_name, decoder_bias_name = "cls.predictions.decoder", "cls.predictions.bias"
    # None stands for the body's.
    masked_lm_activation: Activation | None = None

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        require(config, position_embedding_type="absolute", is_decoder=False)
        spec, width, window = self.spec(config), config.hidden_size, config.max_position_embeddings
        encoder = Stack(
            spec,
            token_table(config, checkpoint, _TABLE, f"{self.decoder_name}.weight"),
            self.blocks(config, checkpoint),
            positions=checkpoint.weight("embeddings.position_embeddings.weight", window, width),
            segments=self.segments(config, checkpoint),
            embedding_norm=self.norm(config, checkpoint, "embeddings.LayerNorm"),
        )
        return Model(encoder)

    def spec(self, config: Any) -> Spec:
        heads = config.num_attention_heads
        return Spec(
            layers=(LayerSpec(),) * config.num_hidden_layers,
            heads=heads,
            key_value_heads=heads,
            head_dim=head_dim(config.hidden_size, heads),
            activation=activation(config, self.activation_setting),
            causal=False,
            pre_norm=False,
        )

    def segments(self, config: Any, checkpoint: Checkpoint) -> Any:
        return checkpoint.weight(
            "embeddings.token_type_embeddings.weight", config.type_vocab_size, config.hidden_size
        )

    def norm(self, config: Any, checkpoint: Checkpoint, name: str) -> Norm:
        return checkpoint.norm(name, "layer", config.layer_norm_eps, config.hidden_size, bias=True)

    def blocks(self, config: Any, checkpoint: Checkpoint) -> Block:
        width, inner = config.hidden_size, getattr(config, self.inner_setting)

        def block(at: str) -> Block:
            return Block(
                attention_norm=self.norm(config, checkpoint, at + self.attention_norm_name),
                qkv=fused(*(checkpoint.linear(at + name, width, width) for name in self.qkv_names)),
                output=checkpoint.linear(at + self.output_name, width, width),
                mlp_norm=self.norm(config, checkpoint, at + self.mlp_norm_name),
                up=checkpoint.linear(at + self.up_name, inner, width),
                down=checkpoint.linear(at + self.down_name, width, inner),
            )

        return stacked([block(f"{self.layer_name}.{i}.") for i in range(config.num_hidden_layers)])

    def classifier(self, config: Any, checkpoint: Checkpoint) -> Classifier:
        width = config.hidden_size
        return labelled(config, [Dense(checkpoint.linear(n, None, width), f) for n, f in self.head])

    def masked_lm(self, config: Any, checkpoint: Checkpoint) -> TokenHead:
        hidden = Dense(
            checkpoint.linear(self.masked_lm_name, config.hidden_size, config.hidden_size),
            self.masked_lm_activation or activation(config, self.activation_setting),
            self.norm(config, checkpoint, self.masked_lm_norm_name),
        )
        biases = f"{self.decoder_name}.bias", self.decoder_bias_name
        last = vocabulary_layer(config, checkpoint, self.decoder_name, _TABLE, *biases)
        return TokenHead("fill_mask", (hidden, last))

    def from_keras(self, backbone: Any) -> Model:
        embeddings = getattr(backbone, "embeddings", backbone)
        segments = getattr(embeddings, "segment_embedding", None)
        tokens = layers.lazy(embeddings.token_embedding.embeddings)
        encoder = layers.stock_stack(backbone.transformer_layers, tokens, causal=False)._replace(
            positions=layers.lazy(embeddings.position_embedding.position_embeddings),
            segments=segments and layers.lazy(segments.embeddings),
            embedding_norm=layers.norm(backbone.embeddings_layer_norm),
        )
        return Model(encoder)

    def adapt_converted(self, backbone: Any, model: Model) -> None:
        super().adapt_converted(backbone, model)
        # KerasHub fixes the activation, and gives BERT another GELU than Transformers does.
        for layer in backbone.transformer_layers:
            layer._feedforward_intermediate_dense.activation = layers.ACTIVATIONS[
                model.body.spec.activation
            ]
