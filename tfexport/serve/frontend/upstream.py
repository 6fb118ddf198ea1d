"""A TF-Serving that only `serve` can reach, and that loads the versions which it is told to.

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
from tfexport.format.signatures import Tensors

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]


def _ask(method: Any, request: Any, timeout: float | None = None) -> Any:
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
        found = get_model_metadata_pb2.SignatureDefMap()
        _ask(self._stub.GetModelMetadata, request).metadata["signature_def"].Unpack(found)
        self.signatures = dict(found.signature_def)

    def forward(self, request: Any, timeout: float | None) -> Any:
        """Sends a `PredictRequest` on, whichever model and version it named."""
        request.model_spec.name = self._name
        request.model_spec.ClearField("version_choice")
        return _ask(self._stub.Predict, request, timeout)

    def call(
        self,
        signature: str,
        tensors: Tensors,
        outputs: Sequence[str] = (),
        timeout: float | None = None,
    ) -> Tensors:
        (request := predict_request(signature, tensors)).output_filter.extend(outputs)
        reply = self.forward(request, timeout)
        return {name: to_array(proto) for name, proto in reply.outputs.items()}


class Upstream:
    """One thread loads and unloads. A version stays loaded while anyone holds its model."""

    def __init__(self, address: str, links: Path) -> None:
        """`links` is an empty folder that TF-Serving can read."""
        channel = grpc.insecure_channel(address, _OPTIONS)
        self._predictions = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        self._management = model_service_pb2_grpc.ModelServiceStub(channel)
        self._links, self._configured = links, set[str]()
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
        # A link keeps its name when `versions --retire` renames the folder.
        (base := self._links / uuid.uuid4().hex).mkdir()
        (base / "1").symlink_to(folder.absolute(), target_is_directory=True)
        model = self._models[base.name] = UpstreamModel(self._predictions, base.name)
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
        if set(self._models) != self._configured:
            self._configure()

    def _configure(self) -> None:
        request = model_management_pb2.ReloadConfigRequest()
        request.config.model_config_list.SetInParent()
        self._configured = set(self._models)
        for name in sorted(self._configured):
            path = str(self._links / name)
            request.config.model_config_list.config.add(
                name=name, base_path=path, model_platform="tensorflow"
            )
        status = _ask(self._management.HandleReloadConfigRequest, request).status
        if status.error_code:
            raise ServerError("UNKNOWN", status.error_message)
