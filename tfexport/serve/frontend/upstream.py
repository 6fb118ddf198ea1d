"""Drives a TF-Serving that only `serve` can reach, and tells it which versions to load.

Each version is a model of its own there. TF-Serving answers a new config once its new models have
loaded, or with the reason why one has not, and it unloads a model that the config leaves out.
"""

import time
import uuid
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    model_management_pb2,
    model_service_pb2_grpc,
    prediction_service_pb2_grpc,
)

from tfexport.client.runtime.protos import predict_request, to_array
from tfexport.errors import ServerError, TfexportError
from tfexport.format.payloads import Tensors

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]


def _call_rpc(method: Any, request: Any, timeout: float | None = None) -> Any:
    try:
        return method(request, timeout=timeout)
    except grpc.RpcError as error:
        raise ServerError(error.code().name, error.details() or "") from error


class UpstreamModel:
    """This is one loaded version. It is called as a `ModelSession` is."""

    def __init__(self, stub: Any, name: str) -> None:
        self._stub, self._name = stub, name
        self.signatures: dict[str, Any] = {}

    def read_signatures(self) -> None:
        request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec={"name": self._name}, metadata_field=["signature_def"]
        )
        signatures = get_model_metadata_pb2.SignatureDefMap()
        reply = _call_rpc(self._stub.GetModelMetadata, request)
        reply.metadata["signature_def"].Unpack(signatures)
        self.signatures = dict(signatures.signature_def)

    def forward(self, request: Any, timeout: float | None) -> Any:
        """Sends a `PredictRequest` on, whichever model and version it named."""
        request.model_spec.name = self._name
        request.model_spec.ClearField("version_choice")
        return _call_rpc(self._stub.Predict, request, timeout)

    def call(
        self,
        signature: str,
        tensors: Tensors,
        outputs: Sequence[str] = (),
        timeout: float | None = None,
    ) -> Tensors:
        """Runs `signature` on `tensors`, and returns the named `outputs`, or all if none is named.

        The arrays have the shapes that the signature declares.
        """
        request = predict_request(signature, tensors)
        request.output_filter.extend(outputs)
        reply = self.forward(request, timeout)
        return {name: to_array(proto) for name, proto in reply.outputs.items()}


class Upstream:
    """Loads and unloads versions in the TF-Serving. Only one thread may do so.

    A version stays loaded while anyone holds its `UpstreamModel`.
    """

    def __init__(self, address: str, links: Path) -> None:
        """Takes the server's gRPC address, and an empty folder `links` that the server can read."""
        channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._predictions = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        self._management = model_service_pb2_grpc.ModelServiceStub(channel)
        self._links = links
        # These are the names of the models in the config that was last sent.
        self._configured: set[str] = set()
        self._models = weakref.WeakValueDictionary[str, UpstreamModel]()

    def wait_until_up(self) -> None:
        # Docker takes connections for a server that is not yet listening.
        while True:
            try:
                return self._configure()
            except ServerError as error:
                if error.code != "UNAVAILABLE":
                    raise
            time.sleep(0.1)

    def load(self, folder: Path) -> UpstreamModel:
        """Has TF-Serving load one version's folder, and waits until it has."""
        # A link keeps its name when `versions --retire` renames the folder.
        base = self._links / uuid.uuid4().hex
        base.mkdir()
        (base / "1").symlink_to(folder.absolute(), target_is_directory=True)
        model = UpstreamModel(self._predictions, base.name)
        self._models[base.name] = model
        try:
            self._configure()
            model.read_signatures()
        except ServerError as error:
            del self._models[base.name]
            reason = error.message.rpartition("due to error: ")[2].rstrip("}, ")
            reason = reason.replace(str(base / "1"), str(folder))
            raise TfexportError(f"TF-Serving cannot load {folder}: {reason}") from error
        return model

    def unload_unused(self) -> None:
        """Unloads the versions whose `UpstreamModel` nobody holds any more."""
        if set(self._models) != self._configured:
            self._configure()

    def _configure(self) -> None:
        """Sends a config with just the models that are held, and waits for it to take effect."""
        request = model_management_pb2.ReloadConfigRequest()
        request.config.model_config_list.SetInParent()
        names = set(self._models)
        # Until this succeeds, TF-Serving may hold the old models and the new, so both count.
        self._configured |= names
        for name in sorted(names):
            path = str(self._links / name)
            request.config.model_config_list.config.add(
                name=name, base_path=path, model_platform="tensorflow"
            )
        status = _call_rpc(self._management.HandleReloadConfigRequest, request).status
        if status.error_code:
            raise ServerError("UNKNOWN", status.error_message)
        self._configured = names
