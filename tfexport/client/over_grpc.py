"""Calls a model through TF-Serving's gRPC API."""

from typing import Any

import grpc
from tensorflow_serving.apis import get_model_metadata_pb2, prediction_service_pb2_grpc

from tfexport.client.address import Address
from tfexport.client.runtime.protos import predict_request, to_array
from tfexport.client.transport import RemoteTransport, Tls
from tfexport.errors import ServerError
from tfexport.format.payloads import Tensors

_CHANNEL_OPTIONS = [
    # The default is 4 MiB.
    ("grpc.max_receive_message_length", -1),
    # Reconnect at the pace of our retries, not after gRPC's own long back-off.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class GrpcTransport(RemoteTransport):
    """This sends requests to TF-Serving's `PredictionService` over one gRPC channel."""

    def __init__(self, address: Address, timeout: float, retries: int, tls: Tls) -> None:
        super().__init__(address, timeout, retries)
        # gRPC would send even a call to this machine to the proxy that `http_proxy` names.
        options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not address.is_loopback))]
        if address.uses_tls:
            files = (tls.ca_cert, tls.client_key, tls.client_cert)
            contents = [file.read_bytes() if file else None for file in files]
            credentials = grpc.ssl_channel_credentials(*contents)
            self._channel = grpc.secure_channel(address.endpoint, credentials, options)
        else:
            self._channel = grpc.insecure_channel(address.endpoint, options)
        self._stub = prediction_service_pb2_grpc.PredictionServiceStub(self._channel)

    def call(self, signature: str, tensors: Tensors) -> Tensors:
        """Calls `Predict` on a signature. Its inputs and outputs are `[rows, ...]`."""
        reply = self._send(self._stub.Predict, predict_request(signature, tensors))
        return {name: to_array(proto) for name, proto in reply.outputs.items()}

    def _metadata(self) -> tuple[list[str], int]:
        request = get_model_metadata_pb2.GetModelMetadataRequest(metadata_field=["signature_def"])
        signature_map = get_model_metadata_pb2.SignatureDefMap()
        reply = self._send(self._stub.GetModelMetadata, request)
        reply.metadata["signature_def"].Unpack(signature_map)
        return list(signature_map.signature_def), reply.model_spec.version.value

    def close(self) -> None:
        self._channel.close()

    def _send(self, method: Any, request: Any) -> Any:
        request.model_spec.name = self._address.name
        if self._address.version is not None:
            request.model_spec.version.value = self._address.version
        elif self._address.label:
            request.model_spec.version_label = self._address.label

        def send(seconds_left: float) -> Any:
            try:
                return method(request, timeout=seconds_left)
            except grpc.RpcError as error:
                raise ServerError(error.code().name, error.details() or "") from error

        return self._with_retries(send)
