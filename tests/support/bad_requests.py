"""What a signature must make of bad requests, through any transport."""

import json

import numpy as np
import pytest

from tfexport.errors import ServerError
from tfexport.format import payloads
from tfexport.format.limits import DEFAULT_MAX_ROWS
from tfexport.format.signatures import SIGNATURES


def request(name, rows):
    rows = [(row, row) for row in rows] if name == "align_ids" else rows
    options = {"max_new_tokens": 3}
    return payloads.request(name, rows, text_pair="good", options=json.dumps(options), **options)


def codes(reply):
    return [error.partition(b":")[0].decode() for error in reply["error"]]


def _bad_texts(name):
    wanted = [""] * 5 if name == "info" else ["invalid_utf8"] * 2 + [""] * 3
    return request(name, [b"\xff", "\ud800", "a\0b", "", "good"]), wanted, "good"


def _bad_ids(name):
    tensors = request(name, [[7, -1], [2**31 - 1], [7], [7], [7, 8, -5]])
    for key in (key for key in tensors if key.endswith("length")):
        tensors[key][2:] = -1, 2**31 - 1, 2
    return tensors, ["invalid_id"] * 2 + ["invalid_length"] * 2 + [""], [7, 8]


def check(client, name):
    call = client.model.transport.call
    tensors, wanted, last = (_bad_texts if "text" in SIGNATURES[name].inputs else _bad_ids)(name)
    reply = call(name, tensors)
    assert codes(reply) == wanted
    for key, (alone,) in call(name, request(name, [last])).items():
        got = reply[key][-1][: len(alone)] if np.ndim(alone) else reply[key][-1]
        is_float = np.asarray(alone).dtype.kind == "f"
        assert np.allclose(got, alone, atol=1e-4) if is_float else np.all(got == alone), key

    for key, values in tensors.items():
        wrong = [values[:, None], values[(0,) * values.ndim + (None,)].reshape(())]
        for shaped in wrong + [values[:1]] * (len(tensors) > 1):
            with pytest.raises(ServerError, match="invalid_shape"):
                call(name, tensors | {key: shaped})
    too_many = {key: np.repeat(v[-1:], DEFAULT_MAX_ROWS + 1, 0) for key, v in tensors.items()}
    with pytest.raises(ServerError, match="too_many_rows"):
        call(name, too_many)

    try:
        assert not len(call(name, request(name, []))["error"])
    except ServerError as error:
        # JSON cannot give an empty list a second dimension.
        assert "http" in client.model.name and any(x.ndim > 1 for x in tensors.values())
        assert "invalid_shape" in error.message
