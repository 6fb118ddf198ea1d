"""Serves TF-Serving's gRPC API for `serve`."""

import copy
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from tensorflow_serving.apis import model_service_pb2_grpc as model_service
from tensorflow_serving.apis import predict_pb2
from tensorflow_serving.apis import prediction_service_pb2_grpc as prediction_service

from tfexport.client.runtime.protos import fill_proto, shape_of, to_array
from tfexport.client.runtime.session import ModelSession
from tfexport.errors import ServerError
from tfexport.serve.frontend.service import MAX_REQUEST_BYTES, Service
from tfexport.serve.frontend.upstream import UpstreamModel

_HEALTH_NAMES = ["", "PredictionService", "ModelService"]
_HEALTH_NAMES += [f"tensorflow.serving.{name}" for name in _HEALTH_NAMES[1:]]
# These threads come on top of those that predict, so refusals and status checks stay quick.
_SPARE_THREADS = 16
# gRPC itself refuses calls once this many for each thread are running or waiting.
_MAX_RPCS_PER_THREAD = 4
# An error's message travels in gRPC's metadata, whose size is limited.
_MAX_ERROR_CHARACTERS = 1024
_MAX_TIMEOUT_SECONDS = 1e6


def _rpc_method(handle: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a method require a `model_spec`, and report a `ServerError` as a gRPC status."""

    @wraps(handle)
    def handler(self: Any, request: Any, context: grpc.ServicerContext) -> Any:
        try:
            if not request.HasField("model_spec"):
                raise _invalid("Missing ModelSpec")
            return handle(self, request, context)
        except ServerError as error:
            context.abort(grpc.StatusCode[error.code], error.message[:_MAX_ERROR_CHARACTERS])

    return handler


def _invalid(message: str) -> ServerError:
    return ServerError("INVALID_ARGUMENT", message)


class _Servicer(prediction_service.PredictionServiceServicer, model_service.ModelServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    @_rpc_method
    def Predict(self, request: Any, context: grpc.ServicerContext) -> Any:
        # This is a copy, since forwarding the request overwrites its `model_spec`.
        spec = copy.copy(request.model_spec)
        with self._service.admitted(spec, "GRPC"):
            number, model = self._service.store(spec).find_for_request(spec)
            for alias, proto in request.inputs.items():
                _require_bounded(alias, proto)
            # With no deadline, gRPC reports one that is centuries away.
            timeout = min(context.time_remaining(), _MAX_TIMEOUT_SECONDS)
            if isinstance(model, UpstreamModel):
                reply = model.forward(request, timeout)
            else:
                reply = _predict(model, request, timeout)
            reply.model_spec.name, reply.model_spec.version.value = spec.name, number
            return reply

    @_rpc_method
    def GetModelMetadata(self, request: Any, _: grpc.ServicerContext) -> Any:
        if set(request.metadata_field) != {"signature_def"}:
            raise _invalid("metadata_field must be signature_def.")
        return self._service.metadata(request.model_spec)

    @_rpc_method
    def GetModelStatus(self, request: Any, _: grpc.ServicerContext) -> Any:
        return self._service.store(request.model_spec).status(request.model_spec)


def _require_bounded(alias: str, proto: Any) -> None:
    """Refuses a `TensorProto` that would unpack to too many bytes.

    A short list of values is filled up to its shape by repeating the last, so a small message can
    be huge.
    """
    num_values = math.prod(max(size, 1) for size in shape_of(proto))
    last_string_bytes = len(proto.string_val[-1]) if proto.string_val else 0
    repeated_bytes = (num_values - len(proto.string_val)) * last_string_bytes
    if num_values + repeated_bytes > MAX_REQUEST_BYTES:
        message = f"{alias} unpacks to larger than {MAX_REQUEST_BYTES} bytes."
        raise ServerError("RESOURCE_EXHAUSTED", message)


def _predict(model: ModelSession, request: Any, timeout: float) -> Any:
    """Runs a `PredictRequest` on an embedded model, and returns the `PredictResponse`."""
    name = request.model_spec.signature_name or "serving_default"
    if name not in model.signatures:
        raise ServerError("FAILED_PRECONDITION", f'Serving signature key "{name}" not found.')
    signature = model.signatures[name]
    output_filter = list(request.output_filter)
    inputs = {**signature.defaults, **request.inputs}
    if inputs.keys() != set(signature.inputs):
        raise _invalid(f"Sent {sorted(inputs)}, but {name} takes {sorted(signature.inputs)}.")
    if len(set(output_filter) & set(signature.outputs)) != len(output_filter):
        raise _invalid(f"output_filter may name each of {sorted(signature.outputs)} once.")
    tensors = {}
    for alias, proto in inputs.items():
        try:
            tensors[alias] = to_array(proto)
        except (ValueError, OverflowError) as error:
            raise _invalid(f"tensor parsing error: {alias}") from error
    reply = predict_pb2.PredictResponse(model_spec={"signature_name": name})
    for alias, array in model.call(name, tensors, output_filter, timeout).items():
        fill_proto(reply.outputs[alias], array)
    return reply


class GrpcServer:
    """Serves the prediction, model and health services from the moment that it is made."""

    def __init__(self, service: Service, endpoint: str) -> None:
        threads = service.max_in_flight + _SPARE_THREADS
        self._server = grpc.server(
            ThreadPoolExecutor(threads),
            maximum_concurrent_rpcs=_MAX_RPCS_PER_THREAD * threads,
            # With port reuse, a second server would share our port instead of failing.
            options=[
                ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
                ("grpc.so_reuseport", 0),
            ],
        )
        servicer = _Servicer(service)
        self._health = health.HealthServicer()
        prediction_service.add_PredictionServiceServicer_to_server(servicer, self._server)
        model_service.add_ModelServiceServicer_to_server(servicer, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self.report_health(True)
        self._server.add_insecure_port(endpoint)
        self._server.start()

    def report_health(self, is_serving: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for name in _HEALTH_NAMES:
            self._health.set(name, states.SERVING if is_serving else states.NOT_SERVING)

    def stop(self, grace: float) -> None:
        self._health.enter_graceful_shutdown()
        self._server.stop(grace).wait()
