"""Calls a model through TF-Serving's REST API, in its columnar format."""

import base64
import json
from typing import Any
from urllib.parse import quote

import numpy as np
import urllib3

from tfexport.client.address import Address
from tfexport.client.transport import RemoteTransport, Tls
from tfexport.errors import ServerError, brief
from tfexport.format.payloads import Tensors

_MAX_CONNECTIONS = 64
# The gRPC code that stands for each HTTP status.
_GRPC_CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    413: "OUT_OF_RANGE",
    429: "RESOURCE_EXHAUSTED",
    501: "UNIMPLEMENTED",
    502: "UNAVAILABLE",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


class RestTransport(RemoteTransport):
    """This sends requests to TF-Serving as JSON, over a pool of HTTP connections."""

    def __init__(self, address: Address, timeout: float, retries: int, tls: Tls) -> None:
        super().__init__(address, timeout, retries)
        files = {"ca_certs": tls.ca_cert, "cert_file": tls.client_cert, "key_file": tls.client_key}
        tls_options: dict[str, Any] = {key: str(path) for key, path in files.items() if path}
        self._pool = urllib3.PoolManager(maxsize=_MAX_CONNECTIONS, retries=False, **tls_options)

    def call(self, signature: str, tensors: Tensors) -> Tensors:
        """Calls `:predict` on a signature. Its inputs and outputs are `[rows, ...]`."""
        inputs = {name: array.tolist() for name, array in tensors.items()}
        body = json.dumps({"signature_name": signature, "inputs": inputs}, default=_bytes_to_json)
        reply = self._with_retries(
            lambda seconds_left: self._send("POST", ":predict", body, seconds_left, "outputs")
        )
        if not isinstance(outputs := reply["outputs"], dict):
            raise ServerError("UNKNOWN", f"{self._address.text} is not a model of tfexport's.")
        # JSON does not say what type a number has, and only a user's own model has a choice.
        float64_names = self._float64_outputs(signature) if signature == "predict" else set()
        return {
            name: np.array(values, np.float64) if name in float64_names else _to_array(values)
            for name, values in outputs.items()
        }

    def _float64_outputs(self, signature: str) -> set[str]:
        ports = self._signatures()[0].get(signature, {}).get("outputs", {})
        return {name for name, port in ports.items() if port["dtype"] == "DT_DOUBLE"}

    def _signatures(self) -> tuple[dict[str, Any], int]:
        reply = self._with_retries(
            lambda seconds_left: self._send("GET", "/metadata", None, seconds_left, "metadata")
        )
        definitions = reply["metadata"]["signature_def"]["signature_def"]
        return definitions, int(reply["model_spec"]["version"])

    def _metadata(self) -> tuple[list[str], int]:
        signatures, version = self._signatures()
        return list(signatures), version

    @property
    def _url(self) -> str:
        address = self._address
        url = f"{address.scheme}://{address.endpoint}/v1/models/{quote(address.name)}"
        if address.version is not None:
            return f"{url}/versions/{address.version}"
        return f"{url}/labels/{quote(address.label)}" if address.label else url

    def close(self) -> None:
        self._pool.clear()

    def _send(
        self, method: str, suffix: str, body: str | None, seconds_left: float, key: str
    ) -> Any:
        """Sends one request, and returns its JSON reply, which must have `key`."""
        try:
            response = self._pool.request(
                method,
                self._url + suffix,
                body=body,
                headers={"Content-Type": "application/json"},
                timeout=urllib3.Timeout(total=seconds_left),
            )
        except urllib3.exceptions.ReadTimeoutError as error:
            raise ServerError("DEADLINE_EXCEEDED", "no reply in time") from error
        except urllib3.exceptions.HTTPError as error:
            raise ServerError("UNAVAILABLE", brief(error.__cause__ or error)) from error
        try:
            reply = dict(json.loads(response.data))
        except (ValueError, TypeError):
            reply = {}
        if response.status == 200 and key in reply:
            return reply
        message = reply.get("error") or f"HTTP {response.status}, not in TF-Serving's format"
        raise ServerError(_GRPC_CODES.get(response.status, "UNKNOWN"), str(message))


def _bytes_to_json(value: bytes) -> Any:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(value).decode()}


def _to_array(values: Any) -> np.ndarray:
    """Returns nested JSON lists as an array of that shape, with the dtype that gRPC gives."""
    first = values
    while isinstance(first, list) and first:
        first = first[0]
    if not isinstance(first, str | dict):
        array = np.array(values)
        if array.dtype.kind == "b":
            return array
        narrow = array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int32)
        return narrow if narrow.dtype.kind == "f" or (narrow == array).all() else array
    array = np.array(values, object)
    decoded = [v.encode() if isinstance(v, str) else base64.b64decode(v["b64"]) for v in array.flat]
    return np.array(decoded, object).reshape(array.shape)
