"""The gRPC side of `serve`."""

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
# Threads beyond those that predict, so that refusals and status checks stay quick under load.
_SPARE_THREADS = 16


def _method(handle: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(handle)
    def handler(self: Any, request: Any, context: grpc.ServicerContext) -> Any:
        try:
            if not request.HasField("model_spec"):
                raise _invalid("Missing ModelSpec")
            return handle(self, request, context)
        except ServerError as error:
            context.abort(grpc.StatusCode[error.code], error.message[:1024])

    return handler


def _invalid(message: str) -> ServerError:
    return ServerError("INVALID_ARGUMENT", message)


class _Servicer(prediction_service.PredictionServiceServicer, model_service.ModelServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    @_method
    def Predict(self, request: Any, context: grpc.ServicerContext) -> Any:
        spec = copy.copy(request.model_spec)
        with self._service.admitted(spec, "GRPC"):
            number, model = self._service.store(spec).find_for_request(spec)
            for alias, proto in request.inputs.items():
                _require_bounded(alias, proto)
            # With no deadline, gRPC reports one that is centuries away.
            timeout = min(context.time_remaining(), 1e6)
            if isinstance(model, UpstreamModel):
                reply = model.forward(request, timeout)
            else:
                reply = _predict(model, request, timeout)
            reply.model_spec.name, reply.model_spec.version.value = spec.name, number
            return reply

    @_method
    def GetModelMetadata(self, request: Any, _: grpc.ServicerContext) -> Any:
        if set(request.metadata_field) != {"signature_def"}:
            raise _invalid("metadata_field must be signature_def.")
        return self._service.metadata(request.model_spec)

    @_method
    def GetModelStatus(self, request: Any, _: grpc.ServicerContext) -> Any:
        return self._service.store(request.model_spec).status(request.model_spec)


def _require_bounded(alias: str, proto: Any) -> None:
    """A short list of values is repeated to fill its shape, so a small message can be huge."""
    size = math.prod(max(size, 1) for size in shape_of(proto))
    last = len(proto.string_val[-1]) if proto.string_val else 0
    if size + (size - len(proto.string_val)) * last > MAX_REQUEST_BYTES:
        message = f"{alias} unpacks to larger than {MAX_REQUEST_BYTES} bytes."
        raise ServerError("RESOURCE_EXHAUSTED", message)


def _predict(model: ModelSession, request: Any, timeout: float) -> Any:
    name = request.model_spec.signature_name or "serving_default"
    if name not in model.signatures:
        raise ServerError("FAILED_PRECONDITION", f'Serving signature key "{name}" not found.')
    signature, wanted = model.signatures[name], list(request.output_filter)
    given = {**signature.defaults, **request.inputs}
    if given.keys() != set(signature.inputs):
        raise _invalid(f"Sent {sorted(given)}, but {name} takes {sorted(signature.inputs)}.")
    if len(set(wanted) & set(signature.outputs)) != len(wanted):
        raise _invalid(f"output_filter may name each of {sorted(signature.outputs)} once.")
    tensors = {}
    for alias, proto in given.items():
        try:
            tensors[alias] = to_array(proto)
        except (ValueError, OverflowError) as error:
            raise _invalid(f"tensor parsing error: {alias}") from error
    reply = predict_pb2.PredictResponse(model_spec={"signature_name": name})
    for alias, array in model.call(name, tensors, wanted, timeout).items():
        fill_proto(reply.outputs[alias], array)
    return reply


class GrpcServer:
    def __init__(self, service: Service, endpoint: str) -> None:
        threads = service.max_in_flight + _SPARE_THREADS
        self._server = grpc.server(
            ThreadPoolExecutor(threads),
            maximum_concurrent_rpcs=4 * threads,
            # With port reuse, a second server would share our port instead of failing.
            options=[
                ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
                ("grpc.so_reuseport", 0),
            ],
        )
        servicer, self._health = _Servicer(service), health.HealthServicer()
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
