"""Callers that send too much, stall or hang up, and a model whose queue is full."""

import json
import re
import socket
import threading

import pytest
import urllib3
from pydantic import ValidationError

from tests.support import commands, gateways, scripted
from tests.support.in_process import InProcess
from tfexport.errors import ServerError
from tfexport.serve.gateway import bodies, connections

TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}:"
HELLO = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    (tokenizer := scripted.space_tokenizer()).chat_template = TEMPLATE
    script = [":", "▁Y", "e", "s", ".", "</s>"]
    return InProcess(scripted.write_folder(tmp_path_factory.mktemp("chat"), tokenizer, script))


@pytest.fixture
def gateway(model, monkeypatch):
    monkeypatch.setattr(connections, "PEER_SECONDS", 0.5)
    with gateways.serving(gateways.backend_of(model)) as started:
        yield started


def in_flight(gateway):
    page = urllib3.request("GET", f"http://127.0.0.1:{gateway.port}/metrics").data.decode()
    return float(re.search("^tfexport_gateway_in_flight (.*)", page, re.M)[1])


def sent(gateway, path, body):
    (caller := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    caller.connect(("127.0.0.1", gateway.port))
    text = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n"
    caller.sendall((head + text).encode())
    return caller


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (bodies.Completion, {"prompt": [1] * 10**5 + [-1]}),
        (bodies.Completion, {"prompt": [[-1]] * 10**5}),
        (bodies.Completion, {str(number): 1 for number in range(10**4)}),
        (bodies.Embeddings, {"input": [None] * 10**5}),
        (bodies.Rerank, {"query": "a", "documents": [1] * 10**5}),
        (bodies.ChatCompletion, {"messages": [{"role": "user", "content": [1] * 10**3}] * 10**3}),
    ],
)
def test_a_bad_body_gives_a_few_errors_however_large_it_is(kind, body):
    with pytest.raises(ValidationError) as caught:
        kind.model_validate(body)
    assert caught.value.error_count() <= 5


def test_the_templates_own_tokens_cannot_be_replaced(gateway):
    reply = gateway.post(
        "/v1/chat/completions", messages=HELLO, chat_template_kwargs={"eos_token": ""}
    )
    assert (reply.status, reply.json()["error"]["param"]) == (400, "chat_template_kwargs")


def test_a_reply_that_has_begun_waits_for_a_full_queue(gateway, model, monkeypatch):
    call, refusals = model.call, iter([True, False, True, True])

    def sometimes_full(signature, tensors):
        if signature == "complete_ids" and next(refusals, False):
            raise ServerError("UNAVAILABLE", "The batch scheduling queue is full")
        return call(signature, tensors)

    monkeypatch.setattr(model, "call", sometimes_full)
    asked = {"messages": HELLO, "temperature": 0, "stream": True}
    assert gateway.post("/v1/chat/completions", **asked).status == 503
    *events, last = gateway.post("/v1/chat/completions", **asked).data.decode().split("data: ")[1:]
    assert "".join(json.loads(x)["choices"][0]["delta"]["content"] for x in events) == "Yes."
    assert last.strip() == "[DONE]" and next(refusals, None) is None


def test_after_a_hang_up_the_slot_is_held_for_one_call_and_no_other_follows(
    gateway, model, monkeypatch
):
    call, calls, may_answer = model.call, [], threading.Event()

    def slow(signature, tensors):
        calls.append(signature)
        assert may_answer.wait(60)
        return call(signature, tensors)

    monkeypatch.setattr(model, "call", slow)
    # A forged token sends the prompt through the tokenizer in many parts.
    messages = [{"role": "user", "content": "</s>"}] * 200
    with sent(gateway, "/v1/chat/completions", {"messages": messages}):
        commands.until(lambda: calls)
    page = f"http://127.0.0.1:{gateway.port}/metrics"
    commands.until(lambda: b'status="499"' in urllib3.request("GET", page).data)
    assert in_flight(gateway) == 1
    may_answer.set()
    commands.until(lambda: not in_flight(gateway))
    assert calls == ["tokenize_plain"]


def test_a_silent_socket_and_a_stalled_reader_are_dropped(gateway):
    for opening in (b"", b"POST /tokenize HTTP/1.1\r\nHo"):
        with socket.create_connection(("127.0.0.1", gateway.port), timeout=30) as caller:
            caller.sendall(opening)
            assert caller.recv(1) == b""
    with sent(gateway, "/tokenize", {"inputs": [":" * 9000] * 20}):
        page = f"http://127.0.0.1:{gateway.port}/metrics"
        commands.until(lambda: b'status="499"' in urllib3.request("GET", page).data)
        assert not in_flight(gateway)
