"""Reads MPNet."""

from dataclasses import replace
from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.bert import Bert
from tfexport.models.families.rope import relative_buckets
from tfexport.models.tuned.spec import Spec
from tfexport.models.tuned.weights import Model

# Transformers fixes these three numbers, whatever the config says.
_NUM_BUCKETS = 32
_MAX_DISTANCE = 128
_PAD_ID = 1


class MPNet(Bert):
    """MPNet is RoBERTa with T5's relative attention bias, and no token type embeddings."""

    model_types = ("mpnet",)
    keras_classes = ()
    prefix = r"mpnet\."
    settings = (*Bert.settings, "relative_attention_num_buckets")

    qkv_names = ("attention.attn.q", "attention.attn.k", "attention.attn.v")
    output_name = "attention.attn.o"
    attention_norm_name = "attention.LayerNorm"

    classifier_layers = (("classifier.dense", "tanh"), ("classifier.out_proj", "linear"))

    masked_lm_dense_name = "lm_head.dense"
    masked_lm_norm_name = "lm_head.layer_norm"
    masked_lm_decoder_name = "lm_head.decoder"
    masked_lm_bias_name = "lm_head.bias"
    masked_lm_activation = "gelu"

    def spec(self, config: Any) -> Spec:
        buckets = relative_buckets(_NUM_BUCKETS, _MAX_DISTANCE, causal=False)
        return replace(super().spec(config), uncounted_id=_PAD_ID, relative_buckets=buckets)

    def segment_embeddings(self, config: Any, checkpoint: Checkpoint) -> None:
        return None

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        encoder = super().from_transformers(config, checkpoint).body
        bias = checkpoint.weight("encoder.relative_attention_bias.weight", None, encoder.spec.heads)
        return Model(encoder._replace(relative_bias=bias))
