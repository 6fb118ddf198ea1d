"""MPNet: RoBERTa with T5's relative attention bias, and no segments."""

from dataclasses import replace
from typing import Any

from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.bert import Bert
from tfexport.models.families.rope import relative_buckets
from tfexport.models.tuned.spec import Spec
from tfexport.models.tuned.weights import Model


class MPNet(Bert):
    model_types = ("mpnet",)
    keras_classes = ()
    prefix = r"mpnet\."
    settings = (*Bert.settings, "relative_attention_num_buckets")
    qkv_names = ("attention.attn.q", "attention.attn.k", "attention.attn.v")
    output_name, attention_norm_name = "attention.attn.o", "attention.LayerNorm"
    head = (("classifier.dense", "tanh"), ("classifier.out_proj", "linear"))
    masked_lm_name, masked_lm_norm_name = "lm_head.dense", "lm_head.layer_norm"
    decoder_name, decoder_bias_name, masked_lm_activation = (
        "lm_head.decoder",
        "lm_head.bias",
        "gelu",
    )

    def spec(self, config: Any) -> Spec:
        # Transformers fixes these three numbers, whatever the config says.
        buckets = relative_buckets(32, 128, causal=False)
        return replace(super().spec(config), uncounted_id=1, relative_buckets=buckets)

    def segments(self, config: Any, checkpoint: Checkpoint) -> None:
        return None

    def from_transformers(self, config: Any, checkpoint: Checkpoint) -> Model:
        encoder = super().from_transformers(config, checkpoint).body
        bias = checkpoint.weight("encoder.relative_attention_bias.weight", None, encoder.spec.heads)
        return Model(encoder._replace(relative_bias=bias))
