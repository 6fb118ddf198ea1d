"""T5 and BART: the options of each row, and KerasHub's own `generate`."""

import keras_hub
import pytest

from tests.support import checkpoints, tiny
from tests.support.in_process import InProcess
from tests.support.task_checks import as_in_training
from tfexport.errors import UnsupportedError
from tfexport.format.payloads import trimmed

hub = keras_hub.models
TEXTS = ["The quick brown fox jumps over the lazy dog.", "a", "Hello there"]


def rows_of(reply):
    ids = trimmed(reply["token_ids"], reply["length"])
    return list(zip(ids, reply["completion"], reply["finish_reason"], strict=True))


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    return InProcess(checkpoints.write_folder(tmp_path_factory.mktemp("bart"), "bart"))


def test_the_checkpoints_defaults_are_in_the_manifest(bart):
    assert bart.user_warnings == []
    assert bart.manifest.model.generation_defaults == {"num_beams": 4, "no_repeat_ngram_size": 3}
    assert "score" not in bart.manifest.signatures


def test_kerashubs_beam_sampler_is_refused_by_name():
    model = tiny.gpt2()
    model.compile(sampler=keras_hub.samplers.BeamSampler())
    with pytest.raises(UnsupportedError, match="BeamSampler"):
        InProcess(model)
    (caution,) = InProcess(model, ignore_generation_config=True).builders[0].user_warnings()
    assert "do not apply: sampler=" in caution


def test_each_row_has_its_own_options(bart):
    options = {"max_new_tokens": [5, 0, 7], "temperature": [0, 0, 2.0], "seed": 3, "top_k": 9}
    together = rows_of(reply := bart.ask("generate", TEXTS, **options))
    assert reply["prompt_length"].tolist() == [len(text) + 2 for text in TEXTS]
    assert [len(ids) for ids, *_ in together] == [5, 0, 7]
    # The forced first token is counted, and spells nothing.
    assert together[0][0][0] == 0 and b"<s>" not in together[0][1]
    alone = bart.ask("generate", TEXTS[2:], **options | {"max_new_tokens": 7, "temperature": 2.0})
    assert rows_of(alone) == together[2:]


def test_a_stop_string_and_a_prompt_that_is_too_long(bart):
    options = {"max_new_tokens": 9, "repetition_penalty": 9.0}
    ((ids, text, _),) = rows_of(bart.ask("generate", TEXTS[:1], **options))
    stop = [byte for byte in text if byte < 128][-1:]
    reply = bart.ask("generate", [TEXTS[0], "a" * 599], stop=bytes(stop), **options)
    (cut, *rest), _ = rows_of(reply)
    assert rest == [text.partition(bytes(stop))[0], b"stop"] and cut == ids[: len(cut)] != ids
    assert reply["error"][1].startswith(b"prompt_too_long")


def keras_bart():
    vocabulary, merges = tiny.trained()
    ids = {p: i for i, p in enumerate(["<s>", "<pad>", "</s>", "<mask>", *vocabulary])}
    preprocessor = hub.BartSeq2SeqLMPreprocessor(hub.BartTokenizer(ids, merges), 40, 12)
    return hub.BartSeq2SeqLM(
        tiny.randomized(hub.BartBackbone(len(ids), 2, 2, 16, 24)), preprocessor
    )


def keras_t5(**options):
    tokenizer = hub.T5Tokenizer(tiny.proto(pad_id=0, eos_id=1, unk_id=2, bos_id=-1))
    backbone = tiny.randomized(hub.T5Backbone(600, 2, 2, 16, 24, **options))
    return hub.T5Seq2SeqLM(backbone, hub.T5Seq2SeqLMPreprocessor(tokenizer, 40, 12))


@pytest.mark.rotating(3)
@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        keras_bart,
        lambda: keras_t5(use_gated_activation=False),
        lambda: keras_t5(activation="gelu", tie_embedding_weights=False, key_value_dim=4),
    ],
)
def test_a_keras_hub_task_generates_as_it_does_in_python(make):
    ours = InProcess(task := make())
    assert ours.verify() == "keras-hub"
    prompts = as_in_training(task.preprocessor.generate_preprocess, TEXTS)
    task.preprocessor = None
    task.compile(sampler="greedy", jit_compile=False, run_eagerly=True)
    wanted = task.generate(prompts, stop_token_ids=None)["decoder_token_ids"][:, 1:].tolist()
    got = rows_of(ours.ask_graph("generate", TEXTS, max_new_tokens=11))
    assert [ids for ids, *_ in got] == wanted
