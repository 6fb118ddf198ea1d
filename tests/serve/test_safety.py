"""No request may end or hold a server, and nothing that has begun is cut off."""

import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import urllib3
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig

import tfexport
from tests.support import commands, jobs
from tfexport.errors import ServerError
from tfexport.format import payloads
from tfexport.format.signatures import SIGNATURES
from tfexport.serve.frontend import version_store

SIZES = [0, 0, 1, 1, 2, 3, 65, 2**20, 2**22 + 1, 2**26, 2**31 - 2, 2**33]


def odd_request(signature, random):
    """Each input has the right rank more often than not, and at most a few values."""
    rows, tensors = random.choice([0, 0, 1, 2]), {}
    for name, spec in SIGNATURES[signature].inputs.items():
        rank = spec.rank if random.random() < 0.9 else random.integers(4)
        shape = [rows, *random.choice(SIZES, 3)][:rank]
        if np.prod(shape, dtype=float) > 1000:
            shape[0] = 0
            shape[2:] = np.minimum(shape[2:], 3)
        value = b"a" if spec.dtype == "string" else random.choice([0, 1, 2, 2, -1])
        tensors[name] = np.full(shape, value, object if spec.dtype == "string" else spec.dtype)
    return tensors


def test_odd_shapes_get_an_answer_or_a_refusal(tiny_client):
    random, outcomes = np.random.default_rng(0), set()
    for signature in tiny_client.signatures():
        for _ in range(25):
            tensors = odd_request(signature, random)
            is_huge = any(max(x.shape[1:], default=0) > 2**22 for x in tensors.values())
            try:
                reply = tiny_client.model.transport.call(signature, tensors)
            except ServerError as error:
                assert "invalid_shape" in error.message, (signature, tensors)
                outcomes.add("refused")
            else:
                assert not is_huge and max(max(x.shape) for x in reply.values()) <= 1100
                outcomes.add(len(reply["error"]))
    assert outcomes == {"refused", 0, 1, 2}


@pytest.mark.parametrize(
    ("signature", "name", "width"),
    [("generate_until", "stop", 2**31 - 2), ("detokenize", "token_ids", 2**26)],
)
def test_no_rows_and_a_huge_width(server, signature, name, width):
    tensors = payloads.request(signature, [], max_new_tokens=1)
    tensors[name] = np.empty((0, width), tensors[name].dtype)
    with tfexport.Client(server.grpc, retries=0) as client:
        with pytest.raises(ServerError, match=r"invalid_shape|unpacks to"):
            client.model.transport.call(signature, tensors)
        assert client.tokenize(["a"])


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://[::1]:3000"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_another_sites_page_is_refused(server, headers, status):
    url = f"http://127.0.0.1:{server.rest_port}/v1/models/tiny"
    assert urllib3.request("GET", url, headers=headers).status == status


class Loaded(str):
    """This stands for a model. Unlike a plain string, it can have a weak reference."""


def test_a_replaced_version_stays_for_as_long_as_it_is_named(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(version_store, "time", clock)
    models = version_store.VersionStore(
        ModelConfig(name="m", base_path=str(tmp_path)), lambda path: Loaded(path.name)
    )
    first = ModelSpec(name="m", version={"value": 1})
    for now in (1, 2):
        (tmp_path / str(now)).mkdir()
        models.refresh()
        assert models.find_for_request(first) == (1, "1")
    assert models.find(ModelSpec(name="m")) == (2, "2")
    # A question about its signatures is no use of it.
    now += version_store.KEEP_REPLACED_SECONDS - 1
    models.refresh()
    assert models.find(first) == (1, "1")
    now += 2
    models.refresh()
    with pytest.raises(ServerError, match="not found"):
        models.find(first)


@pytest.mark.slow
@pytest.mark.parametrize("engine", commands.ENGINES)
def test_what_has_begun_outlasts_a_new_version_and_a_signal(engine, tiny_copy, tmp_path):
    options = {"max_new_tokens": 30, "temperature": 1.5, "seed": 7}
    with commands.serving(tiny_copy, "--engine", engine, "--name", "m") as server:
        client = tfexport.Client(server.grpc, retries=0)
        (whole,) = client.generate(["Hi"], **options)
        pieces = client.stream("Hi", **options)
        first = next(pieces)
        shutil.copytree(tiny_copy / "1", tiny_copy / "next").rename(tiny_copy / "2")
        commands.until(lambda: client.model.pinned().version == 2)
        time.sleep(1)
        assert first + "".join(pieces) == whole.completion
        # A job names its version as a stream does.
        rows = jobs.write_rows(tmp_path / "rows.txt", ["a", "b"])
        flags = "--dataset", rows, "--out", tmp_path / "job"
        jobs.run("apply", f"{server.rest}/versions/1", "tokenize", *flags)
        assert len(jobs.records(tmp_path / "job")) == 2

        with ThreadPoolExecutor() as pool:
            clients = client, tfexport.Client(server.rest, retries=0)
            calls = [
                pool.submit(x.generate_ids, [[5, 6]] * 8, max_new_tokens=1000) for x in clients
            ]
            time.sleep(0.5)
            assert not any(call.done() for call in calls)
            server.process.send_signal(signal.SIGTERM)
            assert [len(call.result()[0].token_ids) for call in calls] == [1000, 1000]
        assert server.process.wait(30) == 0
