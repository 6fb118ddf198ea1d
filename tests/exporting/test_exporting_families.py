"""Whole exports of the tokenizers that are not byte-level BPE, also on TF-Serving's runtime."""

import json

import keras_hub
import pytest
import tensorflow as tf
from tokenizers import BertWordPieceTokenizer

import tfexport
from tests.support import families, tiny
from tfexport.exporting.verification.serving_subprocess import ServingSubprocess
from tfexport.exporting.verification.verify import check_signatures
from tfexport.sources.references.expected import Expected

pytestmark = pytest.mark.slow

hub = keras_hub.models
TEXTS = ["The  naïve LIST [MASK] 你好", "", "cafe\u0301 ------- \t"]


def folder(path, settings, **files):
    path.mkdir()
    (path / "tokenizer_config.json").write_text(json.dumps(settings))
    for name, text in files.items():
        (path / name.replace("_", ".")).write_bytes(text.encode())
    return path


def check_on_tensorflow_2_20(report, other_python):
    with ServingSubprocess(other_python("tf220")) as served:
        served.open(report.path)
        check_signatures(served, report.manifest, Expected.read(report.path), None)


@pytest.mark.rotating(2)
def test_folders_with_no_tokenizer_json(tmp_path, other_python):
    settings = {"tokenizer_class": "BertTokenizer", "pad_token": "[PAD]", "model_max_length": 12}
    bert = folder(tmp_path / "bert", settings, vocab_txt=" \r\n".join(tiny.word_pieces()))
    vocabulary, merges = tiny.clip_vocabulary()
    files = {
        "vocab_json": json.dumps(vocabulary),
        "merges_txt": "\n".join(["#version: 0.2", *merges]),
    }
    clip = folder(tmp_path / "clip", {"tokenizer_class": "CLIPTokenizer"}, **files)
    report = tfexport.export(bert, tmp_path / "out", teacher=clip)
    assert report.manifest.match == "original" and "align_ids" not in report.manifest.signatures

    client = tfexport.Client(report.path)
    reference = BertWordPieceTokenizer({piece: i for i, piece in enumerate(tiny.word_pieces())})
    teacher_ids = families.in_python(hub.CLIPTokenizer(vocabulary, merges))(TEXTS)
    assert [row.teacher_ids for row in client.align(TEXTS)] == teacher_ids
    reference.enable_truncation(12)
    reference.enable_padding(length=12)
    for got, wanted in zip(client.preprocess(TEXTS), reference.encode_batch(TEXTS), strict=True):
        assert (got["token_ids"], got["padding_mask"]) == (wanted.ids, wanted.attention_mask)
    check_on_tensorflow_2_20(report, other_python)


@pytest.mark.rotating(2)
def test_a_sentence_piece_model_with_a_unigram_teacher(tmp_path, other_python):
    rules = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    tokenizer = hub.MistralTokenizer(tiny.proto(model_type="bpe", byte_fallback=True, **rules))
    backbone = tiny.randomized(hub.MistralBackbone(600, 1, 2, 16, 16, 1))
    model = hub.MistralCausalLM(backbone, hub.MistralCausalLMPreprocessor(tokenizer, 64))
    teacher = hub.XLMRobertaTokenizer(tiny.proto())
    report = tfexport.export(model, tmp_path, teacher=teacher, max_new_tokens=4, max_text_bytes=999)

    client = tfexport.Client(tmp_path)
    aligned = client.align(TEXTS)
    assert [row.student_ids for row in aligned] == tokenizer(TEXTS)
    assert [row.teacher_ids for row in aligned] == teacher(TEXTS)
    assert client.detokenize(tokenizer(TEXTS)) == TEXTS
    assert client.generate(["The"])[0].prompt_length == 1 + len(tokenizer("The"))
    check_on_tensorflow_2_20(report, other_python)


def test_a_subclass_that_cannot_be_rebuilt_exports_with_its_own_graph(tmp_path):
    class Shouting(hub.BertTokenizer):
        def tokenize(self, inputs):
            return super().tokenize(tf.strings.upper(inputs))

    tokenizer = Shouting(tiny.word_pieces())
    with pytest.raises(tfexport.InputError, match=r"own `tokenize`.*--cache track"):
        tfexport.export(tokenizer, tmp_path)
    tfexport.export(tokenizer, tmp_path, cache="track")
    wanted = hub.BertTokenizer(tiny.word_pieces())(["THE LIST"])
    assert tfexport.Client(tmp_path).tokenize(["the list"]) == wanted
