"""DistilBERT: BERT under other names, with no segments."""

from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.bert import Bert
from tfexport.models.tuned.weights import Norm


class DistilBert(Bert):
    model_types = ("distilbert",)
    keras_classes = ("DistilBertBackbone",)
    prefix = r"distilbert\."
    settings = ("dim", "hidden_dim", "n_layers", "n_heads", "activation")
    # Sinusoidal positions are stored like any others.
    harmless_settings = ("sinusoidal_pos_embds",)
    activation_setting, inner_setting = "activation", "hidden_dim"
    layer_name = "transformer.layer"
    qkv_names = ("attention.q_lin", "attention.k_lin", "attention.v_lin")
    output_name, attention_norm_name = "attention.out_lin", "sa_layer_norm"
    up_name, down_name, mlp_norm_name = "ffn.lin1", "ffn.lin2", "output_layer_norm"
    head = (("pre_classifier", "relu"), ("classifier", "linear"))
    masked_lm_name, masked_lm_norm_name = "vocab_transform", "vocab_layer_norm"
    decoder_name, decoder_bias_name = "vocab_projector", "vocab_projector.bias"

    def segments(self, config: Any, checkpoint: Checkpoint) -> None:
        return None

    def norm(self, config: Any, checkpoint: Checkpoint, name: str) -> Norm:
        return checkpoint.norm(name, "layer", 1e-12, config.dim, bias=True)
