"""Reads DistilBERT."""

from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.bert import Bert
from tfexport.models.tuned.weights import Norm

# Transformers fixes this, and the config has no setting for it.
_LAYER_NORM_EPSILON = 1e-12


class DistilBert(Bert):
    """DistilBERT is BERT under other names, with no token type embeddings."""

    model_types = ("distilbert",)
    keras_classes = ("DistilBertBackbone",)
    prefix = r"distilbert\."
    settings = ("dim", "hidden_dim", "n_layers", "n_heads", "activation")
    # Sinusoidal positions are stored like any others.
    harmless_settings = ("sinusoidal_pos_embds",)

    activation_setting = "activation"
    mlp_width_setting = "hidden_dim"

    layer_name = "transformer.layer"
    qkv_names = ("attention.q_lin", "attention.k_lin", "attention.v_lin")
    output_name = "attention.out_lin"
    attention_norm_name = "sa_layer_norm"
    up_name = "ffn.lin1"
    down_name = "ffn.lin2"
    mlp_norm_name = "output_layer_norm"

    classifier_layers = (("pre_classifier", "relu"), ("classifier", "linear"))

    masked_lm_dense_name = "vocab_transform"
    masked_lm_norm_name = "vocab_layer_norm"
    masked_lm_decoder_name = "vocab_projector"
    masked_lm_bias_name = "vocab_projector.bias"

    def segment_embeddings(self, config: Any, checkpoint: Checkpoint) -> None:
        return None

    def norm(self, config: Any, checkpoint: Checkpoint, name: str) -> Norm:
        return checkpoint.norm(name, "layer", _LAYER_NORM_EPSILON, config.dim, bias=True)
