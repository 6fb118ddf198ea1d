import keras
import keras_hub
import numpy as np
import pytest
import tensorflow as tf

import tfexport
from tests.support import archive_cases, tiny
from tests.support.archive_cases import TEXTS
from tfexport.exporting.verification.op_audit import audit


def plain(value):
    if isinstance(value, tf.RaggedTensor):
        return value.to_list()
    return np.asarray(value).tolist() if hasattr(value, "shape") else value


def same(a, b):
    return keras.tree.map_structure(plain, a) == keras.tree.map_structure(plain, b)


@pytest.fixture(scope="module")
def preprocessor():
    return keras_hub.models.GPT2CausalLMPreprocessor(tiny.tokenizer(), sequence_length=24)


@pytest.mark.rotating(2)
@pytest.mark.slow
@pytest.mark.parametrize("cache", ["strip", "track"])
@pytest.mark.parametrize("save", [archive_cases.with_archive, archive_cases.with_model])
def test_both_forms_of_export(preprocessor, cache, save, tmp_path):
    reference = preprocessor if cache == "strip" else tf.function(preprocessor)
    wanted = plain(reference(tf.constant(TEXTS))[0]["token_ids"])
    layer = tfexport.exportable(preprocessor, cache=cache)
    assert archive_cases.served_ids(save, layer, tmp_path) == wanted
    assert any("Mutable" in op for op in audit(tmp_path).ops) == (cache == "track")


@pytest.mark.slow
def test_a_functional_model(preprocessor, tmp_path):
    text = keras.Input((), dtype="string")
    keras.Model(text, tfexport.exportable(preprocessor)(text)[0]).export(tmp_path, verbose=False)
    assert same(tf.saved_model.load(tmp_path).serve(tf.constant(TEXTS)), preprocessor(TEXTS)[0])


def test_a_preprocessor_keeps_its_whole_interface(preprocessor):
    layer = tfexport.exportable(preprocessor)
    assert same(layer(TEXTS), preprocessor(TEXTS))
    assert same(layer(TEXTS[0], sequence_length=4), preprocessor(TEXTS[0], sequence_length=4))
    prompt = preprocessor.generate_preprocess(TEXTS)
    assert same(layer.generate_preprocess(TEXTS), prompt)
    assert layer.generate_postprocess(prompt) == preprocessor.generate_postprocess(prompt)
    assert same(next(iter(tf.data.Dataset.from_tensors(TEXTS).map(layer))), preprocessor(TEXTS))


@pytest.mark.rotating(3)
@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"sequence_length": 6, "dtype": "int64"}, {"dtype": "string", "add_prefix_space": True}],
)
def test_a_tokenizer_keeps_its_call_and_outputs(options):
    tokenizer = tiny.tokenizer(**options)
    python, graph = (tfexport.exportable(tokenizer, match=match) for match in ("preset", "tf-data"))
    for text in (TEXTS, TEXTS[1]):
        assert same(python(text), tokenizer(text))
        assert same(
            tf.function(graph)(tf.constant(text)), tf.function(tokenizer)(tf.constant(text))
        )
    assert (python.end_token_id, python.vocabulary_size()) == (600, 601)
    for ids in ([[70, 300], [600]], [70, 300]):
        assert python.detokenize(ids) == tokenizer.detokenize(ids)


@pytest.mark.parametrize("cache", ["strip", "track"])
def test_the_original_is_untouched(cache):
    original = keras_hub.models.GPT2CausalLMPreprocessor(tiny.tokenizer())

    def state():
        layers = (original, original.tokenizer)
        held = [{name: id(value) for name, value in vars(layer).items()} for layer in layers]
        return held, int(original.tokenizer.cache.id2value.size()), len(original._flatten_layers())

    before = state()
    tf.function(tfexport.exportable(original, cache=cache))(tf.constant(TEXTS))
    assert state() == before


@pytest.mark.slow
def test_a_subclass_that_cannot_be_rebuilt_can_be_tracked(tmp_path):
    class Lower(keras_hub.models.GPT2Tokenizer):
        def tokenize(self, inputs):
            return super().tokenize(tf.strings.lower(inputs))

    lower = Lower(*tiny.trained())
    with pytest.raises(tfexport.InputError, match=r"Lower has its own `tokenize`.*cache='track'"):
        tfexport.exportable(lower)
    layer = tfexport.exportable(keras_hub.models.GPT2CausalLMPreprocessor(lower, 8), cache="track")
    (first, *_) = archive_cases.served_ids(archive_cases.with_archive, layer, tmp_path)
    assert (
        first[1:]
        == tf.function(tiny.tokenizer())(tf.constant(TEXTS[0].lower()))[:7].numpy().tolist()
    )


def test_special_tokens_as_text():
    layer = tfexport.exportable(tiny.tokenizer(), special_tokens="text")
    assert layer(TEXTS) == keras_hub.tokenizers.BytePairTokenizer(*tiny.trained())(TEXTS)


def test_bad_input(preprocessor, monkeypatch):
    with pytest.raises(tf.errors.InvalidArgumentError, match="invalid_utf8"):
        tfexport.exportable(preprocessor)(tf.constant([b"\xff"]))
    with pytest.raises(tfexport.InputError, match="not str"):
        tfexport.exportable("gpt2_base_en")
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(tfexport.InputError, match="KERAS_BACKEND=tensorflow"):
        tfexport.exportable(preprocessor)
