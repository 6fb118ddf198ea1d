"""Reads RoBERTa and XLM-R."""

from dataclasses import replace
from typing import Any

from tfexport.models.families.bert import Bert
from tfexport.models.tuned.spec import Spec


class Roberta(Bert):
    """RoBERTa is BERT with positions that count from after the padding id."""

    model_types = ("roberta", "xlm-roberta")
    keras_classes = ("RobertaBackbone",)
    prefix = r"roberta\."

    classifier_layers = (("classifier.dense", "tanh"), ("classifier.out_proj", "linear"))

    masked_lm_dense_name = "lm_head.dense"
    masked_lm_norm_name = "lm_head.layer_norm"
    masked_lm_decoder_name = "lm_head.decoder"
    masked_lm_bias_name = "lm_head.bias"
    masked_lm_activation = "gelu"

    def spec(self, config: Any) -> Spec:
        return replace(super().spec(config), uncounted_id=config.pad_token_id)
