"""RoBERTa and XLM-R: BERT with positions that count from after the padding id."""

from dataclasses import replace
from typing import Any

from tfexport.models.families.bert import Bert
from tfexport.models.tuned.spec import Spec


class Roberta(Bert):
    model_types = ("roberta", "xlm-roberta")
    keras_classes = ("RobertaBackbone",)
    prefix = r"roberta\."
    head = (("classifier.dense", "tanh"), ("classifier.out_proj", "linear"))
    masked_lm_name, masked_lm_norm_name = "lm_head.dense", "lm_head.layer_norm"
    decoder_name, decoder_bias_name, masked_lm_activation = (
        "lm_head.decoder",
        "lm_head.bias",
        "gelu",
    )

    def spec(self, config: Any) -> Spec:
        return replace(super().spec(config), uncounted_id=config.pad_token_id)

    def converter_config(self, config: Any) -> dict[str, Any]:
        # Only XLM-R's converter keeps the token type, and both skip two positions.
        if config.pad_token_id != 1:
            raise ValueError("its converter takes the padding id to be 1")
        return config.to_dict() | {"model_type": "xlm-roberta"}
