"""Each limit refuses what passes it, and lets a client's full batch through."""

from dataclasses import replace

import numpy as np
import pytest

import tfexport
from tests.support import families, texts, tiny
from tests.support.bad_requests import codes
from tests.support.in_process import InProcess
from tfexport.format import payloads
from tfexport.format.export_options import ExportOptions
from tfexport.format.limits import BATCH_ROWS, Limits
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.reader import describe
from tfexport.tokenizer.shards import SHARD_BYTES

LEAST = Limits.least_for(64)


@pytest.fixture(scope="module")
def graph():
    return GraphTokenizer(describe(families.pipeline_of(tiny.tokenizer(), "preset")))


@pytest.fixture(scope="module")
def call():
    return InProcess(tiny.tokenizer(), LEAST, sequence_length=4).call


def test_the_manifest_records_them(tiny_report):
    assert vars(tiny_report.manifest.limits) == {
        "max_text_bytes": 20_000,
        "max_output_elements": 2**25,
        "max_rows": 32_768,
        "max_request_bytes": 64 * 2**20,
        "new_token_limit": 1050,
        "max_model_tokens": 2**19,
        "max_reply_values": 13_000_000,
        "sequence_length": 16,
    }
    assert ExportOptions().limits.max_text_bytes >= 2**20


@pytest.mark.parametrize("name", ["max_rows", "max_request_bytes", "max_output_elements"])
def test_they_must_leave_room_for_a_batch(tmp_path, name):
    options = {"max_text_bytes": 64, name: getattr(LEAST, name)}
    assert getattr(ExportOptions(**options).limits, name) == options[name]
    with pytest.raises(tfexport.InputError, match=f"{name} is .* batch of 32"):
        tfexport.export("gpt2_base_en", tmp_path, **options | {name: options[name] - 1})


def test_serving_default_must_keep_to_the_limit_on_new_tokens():
    assert ExportOptions(max_new_tokens=10_000).limits.new_token_limit == 10_000
    with pytest.raises(tfexport.InputError, match="past the new_token_limit"):
        ExportOptions(new_token_limit=63)


def test_no_caller_can_fail_another_in_a_full_batch(call):
    longest = ["\x01" * 64] * BATCH_ROWS
    assert set(codes(call("offsets", payloads.request("offsets", longest)))) == {""}
    reply = call("offsets", payloads.request("offsets", ["a" * 10**6, *longest[1:]]))
    assert codes(reply) == ["text_too_long"] + [""] * 31

    tensors = payloads.request("pieces", [[5] * 10**5, [5] * 3] + [[5] * 64] * 30)
    for name in ("detokenize", "pieces"):
        assert codes(reply := call(name, tensors)) == ["output_too_large"] + [""] * 31
    assert reply["pieces"].size <= LEAST.max_output_elements


def test_a_request_that_is_too_large_together(call):
    reply = call("offsets", payloads.request("offsets", ["a" * 64] * BATCH_ROWS + ["a"]))
    assert codes(reply) == ["request_too_large"] * BATCH_ROWS + [""]
    end = tiny.tokenizer().end_token_id
    for name in ("detokenize", "pieces"):
        reply = call(name, payloads.request(name, [[end] * 9] * 40))
        assert set(codes(reply)) == {"request_too_large"}


def test_new_tokens(tiny_client):
    request = payloads.request("generate_ids", [[5] * 49, [5] * 1098, [5]], max_new_tokens=2**30)
    request["max_new_tokens"][2] = 2
    reply = tiny_client.model.transport.call("generate_ids", request)
    assert codes(reply) == ["too_many_new_tokens", "", ""]


def test_one_huge_row_beside_thousands_of_tiny_ones(tiny_client):
    reply = tiny_client.model.transport.call(
        "tokenize", payloads.request("tokenize", ["\x01" * 20_000, *["a"] * 5000])
    )
    assert codes(reply) == ["output_too_large"] + [""] * 5000
    assert reply["token_ids"].shape == (5001, 1)


@pytest.mark.parametrize(("seed", "count", "shards"), [(0, 400, 2), (1, 400, 2), (2, 1400, 9)])
def test_shards_keep_each_row_in_its_place(tiny_client, seed, count, shards):
    sizes = np.random.default_rng(seed).choice([0, 0, 1, 300, 9000], count)
    rows = [texts.prose()[start : start + size] for start, size in enumerate(sizes)]
    assert sum(map(len, rows)) > shards * SHARD_BYTES
    reply = tiny_client.model.transport.call("tokenize", payloads.request("tokenize", rows))
    assert payloads.trimmed(reply["token_ids"], reply["length"]) == tiny.tokenizer()(rows)


@pytest.mark.parametrize(
    ("signature", "rows", "refused"),
    [
        ("align", ["\x01" * 20_000] + [""] * 300, 1),
        ("offsets", ["\x01" * 20_000] + [""] * 300, 1),
        ("inspect", ["a" * 99] + ["a"] * 30_000, 1),
        ("pieces", [[5] * 20_000] + [[]] * 300, 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_padding_of_the_whole_reply_counts(tiny_client, signature, rows, refused):
    reply = tiny_client.model.transport.call(signature, payloads.request(signature, rows))
    assert codes(reply) == ["output_too_large"] * refused + [""] * (len(rows) - refused)
    assert sum(values.size for values in reply.values()) < 13_000_000


def test_the_tokens_that_go_through_the_model(tiny_client):
    rows = [[5] * 1000] * 600 + [[5, 6]]
    for signature in ("score_ids", "generate_ids", "neighbours"):
        request = payloads.request(signature, rows, max_new_tokens=1)
        reply = tiny_client.model.transport.call(signature, request)
        assert codes(reply) == ["request_too_large"] * 600 + [""]
    request = payloads.request("generate", ["a"] * 600, max_new_tokens=1000)
    assert set(codes(tiny_client.model.transport.call("generate", request))) == {
        "request_too_large"
    }


def test_a_row_that_comes_alone_is_always_answered():
    tight = replace(Limits.for_text(999), max_model_tokens=5, max_reply_values=10**3)
    ours, text = InProcess(tiny.gpt2(), tight), "Many more tokens than five"
    for signature in ("embed", "inspect", "score"):
        assert codes(ours.ask(signature, [text])) == [""]
        assert codes(ours.ask(signature, [text, text]))[0].endswith("_too_large")
    assert set(codes(ours.ask("preprocess", [""] * 40))) == {"output_too_large"}


def test_larger_outputs_lift_the_limit_on_the_reply():
    assert ExportOptions(max_output_elements=2**28).limits.max_reply_values > 5 * 2**28
    assert ExportOptions(max_reply_values=2**21).limits.max_reply_values == 2**21
