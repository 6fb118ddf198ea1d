"""`tfexport.export` of a model that is in memory."""

import peft
import pytest
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer

import tfexport
from tests.support import model_types
from tests.support.encoders import assert_close
from tests.support.in_process import InProcess
from tests.support.traced_parity import TEXTS
from tfexport.errors import UnsupportedError

pytestmark = [pytest.mark.slow, pytest.mark.torch]

CLASSIFIER = "AutoModelForSequenceClassification"


def test_a_whole_export_of_an_adapter_in_training(tmp_path):
    base = model_types.write_folder(tmp_path / "base", "electra", "masked", CLASSIFIER)
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"], init_lora_weights=False)
    model = peft.get_peft_model(base, lora).train()
    report = tfexport.export(model, tmp_path / "out", signatures=["classify"])
    assert model.training
    assert any("lora_A" in name for name, _ in model.named_parameters())

    inputs = AutoTokenizer.from_pretrained(tmp_path / "base")(TEXTS, padding=True)
    wanted = model.eval()(**inputs.convert_to_tensors("pt")).logits.detach()
    assert_close([x.logits for x in tfexport.Client(report.path).classify(TEXTS)], wanted)


@pytest.mark.usefixtures("no_subprocess")
def test_a_sentence_transformer_with_changed_weights(tmp_path):
    model_types.write_folder(tmp_path, "bert", "masked", "AutoModel")
    model = SentenceTransformer(str(tmp_path))
    torch.nn.init.normal_(model[0].auto_model.embeddings.word_embeddings.weight)
    assert_close((ours := InProcess(model)).client().encode(TEXTS), model.encode(TEXTS))
    assert ours.verify("encode") == "transformers"


@pytest.mark.usefixtures("no_subprocess")
def test_what_saving_would_lose_is_refused(tmp_path):
    model = model_types.tiny_model("bert", "masked", CLASSIFIER)
    tokenizer = model_types.tokenizer("masked")
    with pytest.raises(tfexport.InputError, match="preprocessor="):
        InProcess(model)

    with (
        model.classifier.register_forward_hook(lambda *_: None),
        pytest.raises(UnsupportedError, match="its module classifier has <lambda>"),
    ):
        InProcess(model, preprocessor=tokenizer)

    # No file records this change, and so only the comparison with the object itself can tell.
    model.bert.pooler.activation = torch.nn.Identity()
    with pytest.raises(tfexport.VerificationError, match="differs from its reference"):
        InProcess(model, preprocessor=tokenizer).verify("classify")
