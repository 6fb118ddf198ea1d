"""`complete` on an export: how it reads JSON, and what callers of a server see of beams."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies

import tfexport
from tfexport.format.generation_options import OPTIONS
from tfexport.ops import json_values

PROMPTS = ["The quick brown fox", "Once", "Jumps over the dog, twice."]


@settings(max_examples=60)
@given(strategies.lists(strategies.text(), max_size=4), strategies.booleans())
def test_strings_are_read_as_python_reads_them(strings, escaped):
    text = json.dumps({"a": strings, "b": "".join(strings)}, ensure_ascii=escaped, indent=1)
    assert json_values.is_object(tf.constant([text]))[0]
    keys, values = json_values.members(tf.constant(["", text, " {} "]))
    assert (keys.numpy().tolist(), values.row.numpy().tolist()) == ([b"a", b"b"], [1, 1])
    found = json_values.strings_in(values.values)
    assert [x.decode() for x in found.values.numpy()] == [*strings, "".join(strings)]


def test_options_mean_what_the_inputs_of_generate_mean(tiny_client):
    options = {"max_new_tokens": 9, "temperature": 1.2, "top_k": 40, "top_p": 0.9, "seed": 3}
    options |= {"repetition_penalty": 1.5, "stop": "e"}
    for chosen in (options, {"max_new_tokens": 8}):
        wanted = tiny_client.call("generate", PROMPTS, **chosen)
        rows = tiny_client.call("complete", PROMPTS, options=json.dumps(chosen, indent=2))
        assert rows == [row | {"truncated": False} for row in wanted]
    # This is the export's number of new tokens.
    assert tiny_client.call("complete", PROMPTS, options=["", "{}", '{"top_k": null}']) == rows


BAD_OPTIONS = {
    '{"num_beam": 2}': "an option is unknown; the options are max_new_tokens",
    "{'top_k': 2}": "options must be empty, or a JSON object",
    '{"top_k": 2,}': "options must be empty",
    '{"stop": "\\ud800"}': "options must be empty",
    '{"top_k": 2.5}': "top_k must be a whole number",
    '{"top_k": "2"}': "top_k must be a whole number",
    '{"top_k": 1e99}': "top_k must be a whole number",
    '{"temperature": NaN}': "temperature must be finite",
    '{"do_sample": 1}': "do_sample must be true or false",
    '{"num_beams": 17}': "num_beams must be a whole number, from 1 to 16",
    '{"num_beams": 2, "temperature": 1}': "num_beams cannot be combined with sampling",
    '{"bad_words_ids": [[]]}': "bad_words_ids must be a list of lists of ids",
    '{"suppress_tokens": [999999]}': "an id in the options is not in the vocabulary",
    '{"forced_eos_token_id": 999999}': "an id in the options is not in the vocabulary",
    '{"logit_bias": {"a": 1}}': "logit_bias must be an object from ids",
    '{"allowed_tokens": "A"}': "allowed_tokens must be a bit for each id",
    '{"max_length": 0}': "max_length is less than the prompt's length",
    '{"completion_start": 99}': "completion_start must be at most",
    json.dumps({"stop": ["a"] * 17}): "a row may have 16 stop strings",
    " " * 2**17 + "{}": "options may have at most",
}


def test_a_bad_option_fails_only_its_row(tiny_out):
    client = tfexport.Client(tiny_out, errors="return")
    objects = ["", *BAD_OPTIONS]
    good, *bad = client.call("complete", PROMPTS[:1] * len(objects), options=objects)
    assert [good] == client.call("complete", PROMPTS[:1])
    for error, message in zip(bad, BAD_OPTIONS.values(), strict=True):
        assert error.message.startswith(f"invalid_option: {message}")


def test_no_mix_of_options_fails_a_request(tiny_out):
    values = [None, True, 0, 1, 2, 3, -1, 0.5, 1e38, 2**31 - 1, "", "never", "AAAA", [], [3, 4]]
    values += [[3], [4, 5]], [[[3], -1e400], [[4, 5], 1e38]], {"7": 1e300}, ["a"], {}
    generator = random.Random(0)
    objects = []
    for _ in range(2500):
        options = {name: generator.choice(values) for name in generator.sample(list(OPTIONS), 2)}
        sampling = generator.choice([{}, {}, {"num_beams": 2}, {"temperature": 1, "top_p": 0.5}])
        objects.append(json.dumps(sampling | options | {"max_new_tokens": 2}))
    # This row bans every token.
    objects.append('{"allowed_tokens": "AAAA", "temperature": 1, "top_p": 0.5}')
    client = tfexport.Client(tiny_out, errors="return", batch_size=256)
    rows = client.call("complete", ["a"] * len(objects), options=objects)
    codes = [getattr(row, "code", None) for row in rows]
    assert set(codes) == {None, "invalid_option"} and codes.count(None) > 100


def test_a_long_prompt_is_cut_only_on_request(tiny_client):
    text, window = "ab " * 3000, tiny_client.info()["model"]["context_window"]
    with pytest.raises(tfexport.RowError, match="prompt_too_long"):
        tiny_client.generate([text])
    long, short = tiny_client.generate([text, "ab"], truncation=True, max_new_tokens=3)
    assert (long.truncated, long.prompt_length, short.truncated) == (True, window - 3, False)
    assert [x.truncated for x in tiny_client.stream(text, truncation=True)] == [True]


class Pet(pydantic.BaseModel):
    kind: str = pydantic.Field(max_length=5)
    legs: int = pydantic.Field(ge=0, le=8)
    tame: bool


def test_a_completion_fits_its_constraint(tiny_client):
    options = {"max_new_tokens": 120, "temperature": 1.0, "seed": [1, 2, 3]}
    schema = Pet.model_json_schema()
    rows = tiny_client.generate(PROMPTS, json_schema=schema, **options)
    for row in rows:
        assert row.finish_reason == "stop"
        jsonschema.validate(json.loads(row.completion), schema | {"additionalProperties": False})
    both = {"allOf": [{"properties": {x: {"const": 1}}, "required": [x]} for x in "ab"]}
    (merged,) = tiny_client.generate(
        ["a"], json_schema=both | {"type": "object"}, max_new_tokens=20
    )
    assert merged.completion.startswith('{"a": 1, "b": 1')
    pieces = list(tiny_client.stream(PROMPTS[0], json_schema=schema, **options | {"seed": 1}))
    assert "".join(pieces) == rows[0].completion and len(pieces) > 2

    for row in tiny_client.generate(PROMPTS, regex=r"\d{3}-[é€]{2}", **options):
        assert re.fullmatch(r"\d{3}-[é€]{2}", row.completion) and row.finish_reason == "stop"
    choices = ['"yes"', "no", "no 😀"]
    assert {x.completion for x in tiny_client.generate(PROMPTS, choices=choices)} <= set(choices)
    (cut,) = tiny_client.generate(["a"], json_schema=Pet, max_new_tokens=4)
    assert (cut.finish_reason, len(cut.token_ids)) == ("length", 4)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json_schema": {"$ref": "http://127.0.0.1:1/a"}}, "unsupported"),
        ({"json_schema": {"enum": list(range(50_000))}}, "Shorten it"),
        ({"json_schema": "{"}, "cannot be read"),
        ({"regex": "(?=a)b"}, "unsupported"),
        ({"regex": "a", "choices": ["a"]}, "just one"),
        ({"regex": "a+", "stop": "a"}, "cannot be combined"),
        ({"choices": []}, "at least one"),
    ],
)
def test_a_constraint_that_cannot_be_held_is_refused(tiny_client, options, message):
    with pytest.raises(tfexport.InputError, match=message):
        tiny_client.generate(["a"], **options)


def test_beams_among_other_callers_give_what_they_give_alone(server):
    calls = [
        (PROMPTS[: 1 + index % 3], {"num_beams": 1 + index % 4, "max_new_tokens": 10 + 3 * index})
        for index in range(12)
    ]
    with tfexport.Client(server.grpc) as client, ThreadPoolExecutor(len(calls)) as pool:
        alone = [[client.generate([x], **options)[0] for x in texts] for texts, options in calls]
        together = pool.map(lambda call: client.generate(call[0], **call[1]), calls)
        assert list(together) == alone

        endless = {"num_beams": 8, "max_new_tokens": 1000, "min_new_tokens": 1000}
        hasty = tfexport.Client(server.grpc, timeout=0.3, retries=0)
        with hasty, pytest.raises(tfexport.ServerError) as raised:
            hasty.generate(PROMPTS, **endless)
        assert raised.value.code == "DEADLINE_EXCEEDED"
        assert client.generate(calls[1][0], **calls[1][1]) == alone[1]
