"""Bad requests, to every signature over both protocols. `server` is each engine there is."""

import json

import pytest
import urllib3

import tfexport
from tests.support import bad_requests
from tfexport.format import signatures

NOT_IN_GPT2 = {"tokenize_plain", "classify", "classify_pair", "predict", "encode", "encode_sparse"}
NOT_IN_GPT2 |= {"tag", "tag_document", "answer", "answer_document", "fill_mask"}
SIGNATURES = sorted(set(signatures.SIGNATURES) - NOT_IN_GPT2)


@pytest.mark.parametrize("protocol", ["grpc", "rest"])
@pytest.mark.parametrize("signature", SIGNATURES)
def test_each_gets_an_answer_or_a_clear_error(server, protocol, signature):
    with tfexport.Client(getattr(server, protocol), retries=0, timeout=60) as client:
        bad_requests.check(client, signature)


@pytest.mark.parametrize("escape", ["\\ud800", "\\udc80", "\\udcc3\\udca9", "\\ud800a"])
def test_a_lone_surrogate_in_json_is_never_taken_for_text(server, escape):
    url = f"http://127.0.0.1:{server.rest_port}/v1/models/tiny:predict"
    body = json.dumps({"signature_name": "tokenize", "instances": ["@"]}).replace("@", escape)
    reply = urllib3.request("POST", url, body=body)
    assert reply.status == 400 or reply.json()["predictions"][0]["error"].startswith("invalid_utf8")
