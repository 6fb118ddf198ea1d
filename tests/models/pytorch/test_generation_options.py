"""The options of `complete`, and a checkpoint's settings, beside Transformers' `generate`."""

import json

import llguidance
import llguidance.hf
import numpy as np
import pytest
import torch
import transformers

from tests.support import model_types
from tests.support.in_process import InProcess
from tests.support.traced_parity import TEXTS
from tfexport.errors import UnsupportedError
from tfexport.sources.references.hard_texts import PASSAGE

pytestmark = [pytest.mark.slow, pytest.mark.torch, pytest.mark.usefixtures("no_subprocess")]

END = 2
BEAMS = [
    {"num_beams": 2},
    {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "min_length": 6},
    {"num_beams": 3, "length_penalty": 0.5, "early_stopping": "never", "forced_eos_token_id": END},
    {"num_beams": 3, "length_penalty": -1.0, "repetition_penalty": 1.3, "renormalize_logits": True},
    {"num_beams": 2, "no_repeat_ngram_size": 2, "min_new_tokens": 5},
]


def new_ids(model, tokenizer, text, truncation=False, **options):
    inputs = tokenizer(text, truncation=truncation, return_tensors="pt")
    inputs.pop("token_type_ids", None)
    (output,) = model.generate(**inputs, do_sample=False, **options).tolist()
    ids = output[1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1] :]
    return ids[:-1] if ids[-1] == model.generation_config.eos_token_id else ids


def assert_same_ids(client, model, tokenizer, texts, **options):
    rows = client.generate(texts, **options)
    assert [x.token_ids for x in rows] == [
        new_ids(model, tokenizer, text, **options) for text in texts
    ], options
    return rows


def tiny(folder, model_type, kind, **settings):
    model = model_types.write_folder(folder, model_type, kind)
    model.generation_config.update(**settings)
    model.generation_config.save_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.rotating(6)
@pytest.mark.parametrize(
    "model_type, kind",
    [
        *(("llama", "causal"), ("lfm2", "causal"), ("bart", "seq2seq")),
        *(("t5", "seq2seq"), ("gpt2", "causal"), ("pegasus", "seq2seq")),
    ],
)
def test_beams(model_type, kind, tmp_path):
    model, tokenizer = tiny(tmp_path, model_type, kind)
    client = (ours := InProcess(tmp_path).with_graphs()).client()
    lengths = set()
    for bias, options in zip([1.0, 2.0, 3.0, 5.0, 4.0], BEAMS, strict=True):
        # With no help, a model of random weights would never end.
        options = options | {"max_new_tokens": 9, "sequence_bias": [[[END], bias]]}
        lengths |= {
            len(x.token_ids) for x in assert_same_ids(client, model, tokenizer, TEXTS, **options)
        }
    assert len(lengths) > 2
    ours.verify("complete")


@pytest.mark.rotating(3)
def test_each_logits_processor(tmp_path):
    model, tokenizer = tiny(tmp_path, "llama", "causal")
    client = InProcess(tmp_path).with_graphs().client()
    text = TEXTS[1]
    plain = new_ids(model, tokenizer, text, max_new_tokens=10)
    prompt = tokenizer.encode(text)
    repeats = {"sequence_bias": [[[prompt[2]], 9.0], [[prompt[2], prompt[3]], 20.0]]}
    ends = {"sequence_bias": [[[END], 50.0]]}
    seen = [plain]
    for options in (
        repeats,
        repeats | {"no_repeat_ngram_size": 3},
        repeats | {"encoder_no_repeat_ngram_size": 2},
        repeats | {"repetition_penalty": 9.0},
        ends | {"min_new_tokens": 3},
        ends | {"min_length": len(prompt) + 5, "bad_words_ids": [[END]]},
        {"bad_words_ids": [plain[1:4], [plain[0], 9]]},
        {"suppress_tokens": plain[4:6]},
        {"begin_suppress_tokens": plain[:1]},
        {"forced_eos_token_id": END},
    ):
        (row,) = assert_same_ids(client, model, tokenizer, [text], max_new_tokens=10, **options)
        assert row.token_ids not in seen, options
        seen.append(row.token_ids)
    assert row.finish_reason == "length"
    assert_same_ids(client, model, tokenizer, [text], max_length=len(prompt) + 4)

    def openai_penalties(ids, scores):
        counts = torch.bincount(ids[0, len(prompt) :], minlength=scores.shape[1])
        return scores + 1.5 * counts - 0.5 * (counts > 0) + 2.0 * (torch.arange(len(counts)) == 9)

    options = {"frequency_penalty": -1.5, "presence_penalty": 0.5, "logit_bias": {9: 2.0}}
    wanted = new_ids(model, tokenizer, text, max_new_tokens=10, logits_processor=[openai_penalties])
    assert client.generate([text], max_new_tokens=10, **options)[0].token_ids == wanted != plain
    pieces = client.stream(text, max_new_tokens=10, **options)
    assert [id_ for piece in pieces for id_ in piece.token_ids] == wanted

    probabilities = model(torch.tensor([prompt])).logits[0, -1].softmax(0)
    kept = np.flatnonzero(probabilities >= 0.5 * probabilities.max())
    draws = client.generate(
        [text] * 96, max_new_tokens=1, do_sample=True, min_p=0.5, seed=range(96)
    )
    assert {row.token_ids[0] for row in draws} == set(kept) and len(kept) > 1


@pytest.mark.rotating(3)
def test_a_checkpoints_settings_are_the_defaults(tmp_path):
    settings = {"num_beams": 3, "no_repeat_ngram_size": 2, "min_length": 5, "max_length": 40}
    model, tokenizer = tiny(tmp_path, "bart", "seq2seq", forced_bos_token_id=0, **settings)
    ours = InProcess(tmp_path, max_new_tokens=7, signatures=["generate"]).with_graphs()
    client = ours.client()
    wanted = [new_ids(model, tokenizer, text, max_new_tokens=7) for text in TEXTS]
    assert [row.token_ids for row in client.generate(TEXTS)] == wanted
    assert [row.token_ids for row in client.serving_default(TEXTS[:1])] == wanted[:1]
    ours.verify("complete")

    off = {"num_beams": 1, "no_repeat_ngram_size": 0, "min_length": 0, "forced_eos_token_id": None}
    greedy = [new_ids(model, tokenizer, text, max_new_tokens=7, **off) for text in TEXTS]
    assert greedy != wanted
    assert [x["token_ids"] for x in client.call("generate", TEXTS, max_new_tokens=7)] == greedy
    assert [row.token_ids for row in client.generate(TEXTS, **dict.fromkeys(off))] == greedy

    tokenizer.model_max_length = model_types.WINDOW
    rows = assert_same_ids(
        client, model, tokenizer, [PASSAGE, "Hi"], max_new_tokens=4, truncation=True
    )
    assert [row.truncated for row in rows] == [True, False]

    (file := tmp_path / "generation_config.json").write_text(
        json.dumps(json.loads(file.read_text()) | {"encoder_repetition_penalty": 1.2})
    )
    with pytest.raises(UnsupportedError, match=r"encoder_repetition_penalty=1\.2"):
        InProcess(tmp_path)
    ignoring = InProcess(tmp_path, max_new_tokens=7, ignore_generation_config=True)
    assert [row.token_ids for row in ignoring.client().generate(TEXTS)] == greedy


@pytest.mark.rotating(3)
def test_a_schema_gives_masked_greedy_decoding(tmp_path):
    model, tokenizer = tiny(tmp_path, "llama", "causal")
    properties = {"the name": {"type": "string", "maxLength": 6}, "ages": {"type": "integer"}}
    schema = {"properties": properties, "required": list(properties), "type": "object"}
    style = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    grammar = llguidance.LLMatcher.grammar_from_json_schema(
        schema | {"additionalProperties": False}, style
    )
    rows = InProcess(tmp_path).client().generate(TEXTS, json_schema=schema, max_new_tokens=36)
    for text, row in zip(TEXTS, rows, strict=True):
        matcher = llguidance.LLMatcher(llguidance.hf.from_tokenizer(tokenizer), grammar)
        prompt, ids = tokenizer.encode(text), []
        while len(ids) < 36 and END not in ids:
            is_allowed = torch.tensor(list(matcher.compute_logit_bias())) > 0
            logits = model(torch.tensor([prompt + ids])).logits[0, -1]
            ids.append(int(logits.masked_fill(~is_allowed, -np.inf).argmax()))
            matcher.consume_token(ids[-1])
        assert row.token_ids == [id_ for id_ in ids if id_ != END]


def varied_texts(count):
    sentences = PASSAGE.split(". ")
    random = np.random.default_rng(0)
    return [". ".join(random.choice(sentences, 1 + index % 5)) + "." for index in range(count)]


@pytest.mark.large
@pytest.mark.parametrize(
    "name", ["google-t5/t5-small", "facebook/bart-large-cnn", "openai-community/gpt2"]
)
def test_real_weights(name):
    config = transformers.AutoConfig.from_pretrained(name)
    auto = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    model = getattr(transformers, auto).from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    client = InProcess(name, signatures=["complete"]).with_graphs().client(batch_size=10)
    texts = varied_texts(30)
    if config.model_type == "t5":
        for index, task in enumerate(["summarization", "translation_en_to_de"]):
            settings = dict(config.task_specific_params[task])
            prompts = [settings["prefix"] + text for text in texts[index::2]]
            del settings["prefix"]
            assert_same_ids(client, model, tokenizer, prompts, **settings)
    elif config.model_type == "gpt2":
        assert_same_ids(client, model, tokenizer, texts, num_beams=4, max_new_tokens=16)
    else:
        assert_same_ids(client, model, tokenizer, texts, max_new_tokens=64)
