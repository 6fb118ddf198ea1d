"""What is read from an encoder's files, and what is refused."""

import json
import shutil

import keras_hub
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig

from tests.support import checkpoints, encoders, seeded, tiny
from tests.support.in_process import InProcess
from tfexport.errors import InputError
from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.kerashub.conversion import converted_backbone, load_converted_weights

pytestmark = pytest.mark.slow


def read(source, length=None):
    return InProcess(source, sequence_length=length)


@pytest.fixture
def folder(tmp_path):
    return seeded.write_folder(tmp_path, seeded.recorded()["bert_pairs"])


def configure(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def rewrite(folder, changes):
    """None drops a tensor."""
    weights = load_file(file := folder / "model.safetensors") | changes
    save_file({name: value for name, value in weights.items() if value is not None}, file)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"num_attention_heads": 5}, "5 heads"),
        ({"num_hidden_layers": 3}, "have no encoder.layer.2"),
        ({"id2label": {"0": "a", "1": "b"}}, "head's 3 classes"),
    ],
)
def test_a_config_that_cannot_be_followed(folder, changes, message):
    configure(folder / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        read(folder)


@pytest.mark.parametrize(
    ("recipes", "name", "setting", "table"),
    [
        (seeded, "bert_pairs", "max_position_embeddings", "position_embeddings"),
        (seeded, "bert_pairs", "type_vocab_size", "token_type_embeddings"),
        (seeded, "clip_gelu", "max_position_embeddings", "position_embedding"),
        (checkpoints, "bart", "max_position_embeddings", "embed_positions"),
    ],
)
def test_a_table_of_another_size_than_the_config_says(tmp_path, recipes, name, setting, table):
    recipe = recipes.recorded()[name]
    recipes.write_folder(tmp_path, recipe | {"config": recipe["config"] | {setting: 1000}})
    with pytest.raises(InputError, match=f"{table}.weight .* does not fit config.json"):
        read(tmp_path)


def test_a_weight_that_does_not_fit_keras_hubs_conversion(tmp_path):
    checkpoints.write_folder(tmp_path, "gpt2")
    config = AutoConfig.from_pretrained(tmp_path, vocab_size=999).to_dict()
    with pytest.raises(InputError, match=r"wte.weight .* does not fit config.json"):
        load_converted_weights(
            converted_backbone(config, Checkpoint(lambda: tmp_path, r"transformer\."))
        )


@pytest.mark.parametrize(
    ("family", "value"),
    [
        *((family, True) for family in ("bert", "roberta", "distilbert", "modernbert")),
        *((family, value) for family in ("t5", "bart") for value in (True, False)),
        ("clip_text_model", False),
    ],
)
def test_an_is_causal_that_changes_transformers_answer_is_refused(folder, family, value):
    seeded.write_json(folder / "config.json", {"model_type": family, "is_causal": value})
    configure(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    with pytest.raises(InputError, match=f"is_causal={value}"):
        read(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"classifier.weight": None}, "have no classifier.weight"),
        ({"classifier.weight": np.zeros((3, 31), "float32")}, r"shape \(3, 31\)"),
        ({"classifier.weight": np.zeros((3, 32), "int8")}, "quantized to I8"),
    ],
)
def test_weights_that_do_not_fit(folder, changes, message):
    rewrite(folder, changes)
    with pytest.raises(InputError, match=message):
        _ = read(folder).plan.network.variables()


def test_pickled_and_damaged_weights(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(InputError, match="download it again"):
        read(folder)
    file.rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"pickled weights \(pytorch_model.bin\).*\[torch\]"):
        read(folder)


def test_shards_bfloat16_and_old_names(tmp_path):
    values = np.array([1.5, -2], ml_dtypes.bfloat16)
    homes = {"a.LayerNorm.gamma": "model-1.safetensors", "a.LayerNorm.beta": "model-2.safetensors"}
    for sign, (name, file) in zip((values, -values), homes.items(), strict=True):
        save_file({name: sign}, tmp_path / file)
    seeded.write_json(tmp_path / "model.safetensors.index.json", {"weight_map": homes})
    checkpoint = Checkpoint(lambda: tmp_path)
    assert checkpoint.weight("a.LayerNorm.weight", 2).numpy().tolist() == [1.5, -2]
    assert checkpoint.weight("a.LayerNorm.bias", 2).numpy().tolist() == [-1.5, 2]


def test_the_window(folder):
    assert read(folder, 9).manifest.encoder.window == 9
    with pytest.raises(InputError, match="at most 24"):
        read(folder, 25)
    with pytest.raises(InputError, match="at least 4"):
        read(folder, 3)


def test_a_random_head_is_never_silent(folder, tmp_path):
    task = encoders.classifier()
    assert "looks untrained" in read(task).user_warnings[0]
    assert not read(task).manifest.classifier.looks_trained
    assert read(tiny.randomized(task)).user_warnings == []

    task.save_to_preset(preset := tmp_path / "preset")
    (preset / "task.weights.h5").unlink()
    with pytest.raises(InputError, match=r"would be random.*--backbone-only"):
        read(preset)
    headless = InProcess(preset, backbone_only=True).manifest
    assert headless.classifier is None and list(headless.left_out) == ["BertTextClassifier"]

    assert read(folder).user_warnings == []
    rewrite(folder, {"classifier.bias": np.zeros(3, "float32")})
    assert "looks untrained" in read(folder).user_warnings[0]
    # A reranker, whose loss leaves the bias alone.
    head = {
        "classifier.weight": np.ones((1, 32), "float32"),
        "classifier.bias": np.zeros(1, "float32"),
    }
    rewrite(folder, head)
    configure(folder / "config.json", id2label={"0": "relevant"})
    assert read(folder).user_warnings == []


def test_sentence_transformers_modules(tmp_path):
    folder = seeded.write_folder(tmp_path, seeded.recorded()["sentence"])
    shutil.rmtree(folder / "2_Dense")
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    listed = [{"type": f"sentence_transformers.models.{t}", "path": p} for t, p in modules]
    seeded.write_json(folder / "modules.json", listed)
    seeded.write_json(folder / "1_Pooling/config.json", {"pooling_mode": "cls"})
    assert read(folder).plan.network.sentence[:3] == (("cls",), (), True)

    router = {"type": "sentence_transformers.models.Router", "path": ""}
    seeded.write_json(folder / "modules.json", [router])
    with pytest.raises(InputError, match=r"its modules are Router.*--backbone-only"):
        read(folder)


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_a_classifier_with_its_own_activation(activation):
    task = tiny.randomized(encoders.classifier("DistilBert", activation=activation))
    texts = ["a very good film", "[PAD] bad"]
    reply = (ours := InProcess(task)).ask("classify", texts)
    ours.verify()
    encoders.assert_close(reply["probabilities"], task(task.preprocessor(texts)))


def test_a_classifier_without_probabilities_serves_predict():
    task, texts = encoders.classifier(activation="tanh"), ["a very good film", "bad"]
    with pytest.raises(InputError, match="ends in tanh"):
        InProcess(task, graph="tuned")
    ours = read(task)
    assert "classify" not in ours.manifest.signatures
    (name,) = ours.manifest.predictor.outputs
    encoders.assert_close(ours.ask("predict", texts)[name], task(task.preprocessor(texts)))


def test_a_keras_hub_sentence_embedder():
    parts = encoders.classifier()
    preprocessor = keras_hub.models.BertTextEmbedderPreprocessor(parts.preprocessor.tokenizer, 16)
    task = keras_hub.models.BertTextEmbedder(parts.backbone, preprocessor, pooling_mode="max")
    texts = ["a very good film", "[PAD] bad"]
    reply = (ours := InProcess(task)).ask("embed", texts)
    ours.verify()
    encoders.assert_close(reply["sentence_embedding"], task(preprocessor(texts)))


def test_a_masked_language_model_is_framed_without_masking():
    parts = encoders.classifier()
    preprocessor = keras_hub.models.BertMaskedLMPreprocessor(parts.preprocessor.tokenizer, 12)
    task = tiny.randomized(keras_hub.models.BertMaskedLM(parts.backbone, preprocessor))
    facts = read(task).manifest.encoder
    assert (facts.window, facts.prefix, facts.suffix) == (12, [2], [3])
