"""The gateway and streaming, with OpenAI's own client and curl, on each engine."""

import json
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack
from functools import partial

import numpy as np
import openai
import pytest
import urllib3

import tfexport
from tests.support import commands
from tests.support.tiny import END

KEY = "open sesame"
PROMPT = "The quick brown fox"
# The tiny model's draws are mostly stray bytes and parts of characters.
SEEDED = {"temperature": 1.5, "seed": 7}


@pytest.fixture(scope="module")
def gateway(server):
    flags = "--max-body-bytes", 100_000, "--max-in-flight", 2, "--allowed-host", "proxy.example"
    with commands.gateway(server.grpc, *flags, env={"TFEXPORT_API_KEY": KEY}) as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    with tfexport.Client(server.grpc) as opened:
        yield opened


@pytest.fixture
def create(gateway):
    return partial(gateway.client.completions.create, model="tiny", prompt=PROMPT)


def fetch(gateway, path, body=None, key=KEY, **headers):
    url, headers["Authorization"] = gateway.url.removesuffix("/v1") + path, f"Bearer {key}"
    return urllib3.request("POST" if body else "GET", url, body=body, headers=headers, retries=0)


def metric(gateway, name):
    found = re.search(
        rf"^tfexport_gateway_{name} (.*)", fetch(gateway, "/metrics").data.decode(), re.M
    )
    return float(found[1]) if found else 0


@pytest.mark.parametrize("options", [{"temperature": 0}, SEEDED, SEEDED | {"top_p": 0.8}])
def test_a_stream_adds_up_to_the_whole_reply(create, client, options):
    (whole,) = client.generate([PROMPT], max_new_tokens=60, **options)
    reply = create(max_tokens=60, **options)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (whole.completion, whole.finish_reason)
    # A prompt has the start token too.
    counts = 1 + len(client.tokenize([PROMPT])[0]), len(whole.token_ids)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == counts
    usage = {"include_usage": True}
    *chunks, last = create(max_tokens=60, stream=True, stream_options=usage, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.completion
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert len(chunks) > 2 and reasons == [None] * (len(chunks) - 1) + [whole.finish_reason]
    assert (last.choices, last.usage) == ([], reply.usage)


@pytest.mark.slow
def test_stop_strings_and_characters_that_span_chunks(client):
    for seed in range(4):
        options = SEEDED | {"seed": seed, "max_new_tokens": 30, "repetition_penalty": 1.3}
        (free,) = client.generate([PROMPT], **options)
        assert "".join(client.stream(PROMPT, **options)) == free.completion
        # The first chunks end after 1 token and after 5 to 10.
        for start in (0, 2, 5, 9, 14):
            stops = [free.completion[start : start + 7], free.completion[start:][:3] + "never"]
            (whole,) = client.generate([PROMPT], stop_strings=stops, **options)
            pieces = list(client.stream(PROMPT, stop_strings=stops, **options))
            assert "".join(pieces) == whole.completion
            assert [id_ for piece in pieces for id_ in piece.token_ids] == whole.token_ids
            assert pieces[-1].finish_reason == whole.finish_reason


def test_choices_seeds_and_stops(create, client):
    reply = create(prompt=[PROMPT, "Hi"], n=2, **SEEDED)
    prompts, seeds = [PROMPT, PROMPT, "Hi", "Hi"], [7, 8, 7, 8]
    wanted = client.generate(prompts, temperature=1.5, seed=seeds, max_new_tokens=16)
    assert [(x.index, x.text) for x in reply.choices] == list(
        enumerate(row.completion for row in wanted)
    )
    assert reply.usage.prompt_tokens == 2 + sum(map(len, client.tokenize([PROMPT, "Hi"])))
    stop = re.findall("[a-z]{2}", text := wanted[0].completion)[-1]
    (ids,) = client.tokenize([END + PROMPT])
    (choice,) = create(prompt=ids, stop=["never", stop], **SEEDED).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    # OpenAI's default temperature is 1.
    assert create().choices[0].text != create().choices[0].text


def test_log_probabilities_are_those_of_score(create, client):
    (choice,) = create(echo=True, max_tokens=0, logprobs=2).choices
    (scored,), found = client.score([PROMPT]), choice.logprobs
    assert choice.text == "".join(found.tokens) == PROMPT
    assert [
        PROMPT[at:].startswith(x) for at, x in zip(found.text_offset, found.tokens, strict=True)
    ] == [True] * len(found.tokens)
    assert len(found.top_logprobs[1]) in (2, 3)
    np.testing.assert_allclose(found.token_logprobs, scored.logprobs, atol=1e-5)


@pytest.mark.parametrize(
    ("given", "param"),
    [
        ({"presence_penalty": 2.5}, "presence_penalty"),
        ({"logit_bias": [5]}, "logit_bias"),
        ({"suffix": "."}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"extra_body": {"typical_p": 0.1}}, "typical_p"),
        ({"temperature": 3}, "temperature"),
        ({"max_tokens": 5000}, "prompt"),
        ({"max_tokens": 5000, "stream": True}, "prompt"),
        ({"n": 100, "prompt": ["a", "b"]}, "n"),
        ({"n": 64, "prompt": "\x01" * 1000, "echo": True, "logprobs": 20}, None),
        ({"prompt": [10**6], "stream": True}, None),
    ],
)
def test_what_is_not_followed_is_refused_by_name(create, given, param):
    with pytest.raises(openai.BadRequestError) as caught:
        create(**given)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


def test_models_and_the_routes_that_they_serve(gateway, create):
    assert [model.id for model in gateway.client.models.list()] == ["tiny"]
    assert create(presence_penalty=0, user="me", max_tokens=1).model == "tiny"
    with pytest.raises(openai.NotFoundError, match="Choose tiny"):
        create(model="gpt-4")
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        gateway.client.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": "Hi"}]
        )
    with pytest.raises(openai.BadRequestError, match=r"not made to embed\. Use /v1/completions"):
        gateway.client.embeddings.create(model="tiny", input=PROMPT)


def test_tokens_and_their_alignment(gateway, tiny_model):
    def post(path, **body):
        return fetch(gateway, path, json.dumps(body)).json()

    tokenizer = tiny_model.preprocessor.tokenizer
    ids = [int(tokenizer.start_token_id), *map(int, tokenizer(PROMPT))]
    reply = post("/tokenize", prompt=PROMPT, return_token_strs=True)
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (ids, len(ids), 1100)
    assert reply["token_strs"] == list(map(tokenizer.id_to_token, ids))
    assert post("/detokenize", tokens=ids[1:])["prompt"] == PROMPT
    ((start, *tokens),) = post("/tokenize", inputs=PROMPT)
    assert (start["special"], start["start"]) == (True, None)
    assert "".join(PROMPT[x["start"] : x["stop"]] for x in tokens) == PROMPT
    (row,) = post("/align", inputs=[PROMPT])["data"]
    assert (row["student_ids"], row["group_end"][-1]) == (ids[1:], len(PROMPT))


def test_a_request_is_recorded_under_its_id_and_its_model(gateway):
    failed = 'failed_rows_total{code="invalid_id",model="tiny",version="1"}'
    before, body = metric(gateway, failed), json.dumps({"prompt": [10**6]})
    reply = fetch(gateway, "/v1/completions", body, **{"X-Request-Id": "mine-1"})
    assert (reply.headers["X-Request-Id"], reply.headers["X-Model-Version"]) == ("mine-1", "1")
    assert metric(gateway, failed) == before + 1
    line = json.loads(next(line for line in gateway.process.stderr if "mine-1" in line))
    assert (line["route"], line["status"], line["model"]) == ("/v1/completions", 400, "tiny")


def test_another_sites_page_is_refused(gateway):
    for headers in ({"Host": "rebound.example"}, {"Origin": "https://page.example"}):
        assert fetch(gateway, "/v1/models", **headers).status == 403
    assert fetch(gateway, "/v1/models", Host="Proxy.example:443").status == 200


def test_the_key_and_the_limit_on_bodies(gateway):
    paths = "/health", "/metrics", "/v1/models"
    assert [fetch(gateway, path, key="other").status for path in paths] == [200, 401, 401]
    for body, status in [("{", 400), ("[]", 400), (b"\xff", 400), (" " * 100_001, 413)]:
        reply = fetch(gateway, "/v1/completions", body)
        assert (reply.status, reply.json()["error"]["type"]) == (status, "invalid_request_error")
    assert fetch(gateway, "/v1/other").status == 404


@pytest.mark.slow
def test_curl_and_the_call_command(gateway, server, client):
    (whole,) = client.generate([PROMPT], max_new_tokens=16)
    body = json.dumps({"model": "tiny", "prompt": PROMPT, "temperature": 0, "stream": True})
    command = ["curl", "-sN", f"{gateway.url}/completions", "-H", f"Authorization: Bearer {KEY}"]
    printed = subprocess.run([*command, "-d", body], capture_output=True, text=True).stdout
    *events, last = (event.removeprefix("data: ") for event in printed.strip().split("\n\n"))
    assert "".join(json.loads(x)["choices"][0]["text"] for x in events) == whole.completion
    assert last == "[DONE]"
    call = "call", server.rest, "generate", PROMPT, "--max-new-tokens", 16
    assert commands.succeed(*call, "--stream").stdout == commands.succeed(*call).stdout


def test_a_request_takes_one_slot_and_a_hang_up_frees_it(gateway, create):
    body = json.dumps({"model": "tiny", "prompt": "Hi", "max_tokens": 1000, "n": 64, "top_k": 1})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    made = 'tokens_total{kind="completion",model="tiny"}'
    with ExitStack() as callers:
        for count in (1, 2):
            assert create(max_tokens=1).choices
            address = "127.0.0.1", urllib3.util.parse_url(gateway.url).port
            caller = callers.enter_context(socket.create_connection(address))
            caller.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            commands.until(lambda count=count: metric(gateway, "in_flight") == count)
        before = metric(gateway, made)
        with pytest.raises(openai.RateLimitError):
            create()
    commands.until(lambda: metric(gateway, "in_flight") == 0)
    assert metric(gateway, 'requests_total{route="/v1/completions",status="499"}') == 2
    assert metric(gateway, made) == before and create(max_tokens=1).choices


@pytest.mark.slow
def test_callers_choose_a_version_and_stable_is_the_default(stored, tmp_path):
    base = shutil.copytree(stored / "predictor", tmp_path / "moods")
    shutil.copytree(base / "1", base / "2")
    flags = "--engine", "embedded", "--label", "stable=1", "--label", "canary=2"
    with commands.serving(base, *flags) as server, commands.gateway(server.rest) as gateway:
        wanted = tfexport.Client(server.rest).predict(["a b"])
        for suffix, version in (("", 1), (":canary", 2), (":2", 2), ("/labels/stable", 1)):
            body = json.dumps({"model": f"moods{suffix}", "inputs": ["a b"]})
            reply = fetch(gateway, "/predict", body).json()
            assert (reply["model_version"], reply["predictions"]) == (version, wanted)
        for suffix in (":3", ":beta"):
            body = json.dumps({"model": f"moods{suffix}", "inputs": "a"})
            assert fetch(gateway, "/predict", body).status == 404


@pytest.mark.slow
def test_a_stream_stays_on_its_version(tiny_copy):
    with tfexport.Client(tiny_copy) as client:
        pieces = client.stream(PROMPT, max_new_tokens=30, **SEEDED)
        first = next(pieces)
        (whole,) = client.generate([PROMPT], max_new_tokens=30, **SEEDED)
        # A newer version that cannot load would fail any request that reached it.
        shutil.copytree(tiny_copy / "1", tiny_copy / "2")
        (tiny_copy / "2/saved_model.pb").write_bytes(b"")
        assert first + "".join(pieces) == whole.completion


@pytest.mark.slow
def test_an_open_gateway_is_refused_and_a_missing_server_is_not_ready():
    target = f"grpc://127.0.0.1:{commands.free_ports()[0]}/later"
    with commands.gateway(target) as gateway:
        assert fetch(gateway, "/health").status == 503
        with pytest.raises(openai.InternalServerError, match="not ready"):
            gateway.client.completions.create(model="later", prompt="Hi")
    assert "Anyone who can reach" not in gateway.process.stderr.read()
    # No machine has this address, so nothing is bound.
    result = commands.run("gateway", target, "--host", "192.0.2.1", timeout=60)
    assert result.returncode == 2 and "Set TFEXPORT_API_KEY, or give" in result.stderr
    result = commands.run("gateway", target, "--host", "192.0.2.1", "--allow-no-key", timeout=60)
    assert "Anyone who can reach" in result.stderr and "Cannot listen" in result.stderr


def test_a_bias_and_a_penalty_reach_the_model(create, client):
    ((token_id,),) = client.tokenize(["z"])
    options = {"temperature": 0, "max_tokens": 4, "logit_bias": {str(token_id): 100}}
    assert create(**options).choices[0].text == "zzzz"
    (row,) = client.generate([PROMPT], max_new_tokens=30, frequency_penalty=2.0)
    assert (
        create(temperature=0, max_tokens=30, frequency_penalty=2).choices[0].text == row.completion
    )
