"""An export's folder as a preprocessor, and `--chat-template`."""

import keras_hub
import numpy as np
import pytest
from transformers import AutoTokenizer

import tfexport
from tests.support import checkpoints, tiny
from tests.support.in_process import InProcess
from tfexport.sources.chat import read_chat_template
from tfexport.sources.opening import open_source

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
MESSAGES = [{"role": "user", "content": "Hello, fox"}]


def test_an_export_frames_a_text_as_its_own_preprocessor_did(tiny_out, tiny_model):
    bare = keras_hub.models.GPT2CausalLM(tiny_model.backbone, preprocessor=None)
    ours = InProcess(bare, preprocessor=tiny_out, sequence_length=8)
    texts = ["The fox", "The quick brown fox jumps over the lazy dog."]
    layer = keras_hub.models.GPT2CausalLMPreprocessor(tiny.tokenizer(), sequence_length=8)
    found = ours.ask("preprocess", texts)
    for name, wanted in layer(texts)[0].items():
        assert np.array_equal(found[name], wanted)
    (made,) = ours.client().generate(["The fox"], max_new_tokens=4)
    assert made == tfexport.Client(tiny_out).generate(["The fox"], max_new_tokens=4)[0]
    with pytest.raises(tfexport.InputError, match="exported with --match preset"):
        InProcess(bare, preprocessor=tiny_out, match="tf-data")


def test_an_export_that_does_not_say_how_it_frames_is_refused(stored, tiny_model):
    with pytest.raises(tfexport.InputError, match="Export it again"):
        open_source(tiny_model, preprocessor=stored / "chat")


@pytest.mark.slow
def test_a_given_template_is_applied_as_transformers_applies_it(tmp_path):
    source = checkpoints.write_folder(tmp_path / "source", "llama")
    (file := tmp_path / "chat.jinja").write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    options = {"tokenizer_only": True, "signatures": ["tokenize_plain"], "chat_template": file}
    tfexport.export(source, tmp_path / "out", **options)
    wanted = AutoTokenizer.from_pretrained(source).apply_chat_template(
        MESSAGES, chat_template=TEMPLATE, add_generation_prompt=True, return_dict=False
    )
    assert tfexport.Client(tmp_path / "out").chat_prompts([MESSAGES]) == [wanted]


@pytest.mark.parametrize(
    ("text", "message"), [("{% for m in", "is not valid"), ("Hello", "does not write a user's")]
)
def test_a_file_that_is_no_chat_template_is_refused(tmp_path, text, message):
    (file := tmp_path / "chat.jinja").write_text(text)
    with pytest.raises(tfexport.InputError, match=message):
        read_chat_template(file)
