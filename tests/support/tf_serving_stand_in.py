"""As much of `tensorflow_model_server` as `serve` uses: a socket, reloads and predictions."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    model_management_pb2,
    model_service_pb2_grpc,
    prediction_service_pb2_grpc,
)

from tfexport.client.runtime.session import ModelSession
from tfexport.errors import TfexportError
from tfexport.serve.frontend.grpc_api import _predict


class StandIn(
    prediction_service_pb2_grpc.PredictionServiceServicer,
    model_service_pb2_grpc.ModelServiceServicer,
):
    def __init__(self):
        self.models = {}

    def HandleReloadConfigRequest(self, request, context):
        try:
            self.models = {
                one.name: self.models.get(one.name) or ModelSession(Path(one.base_path, "1"))
                for one in request.config.model_config_list.config
            }
        except TfexportError as error:
            context.abort(grpc.StatusCode.UNKNOWN, f"{{{{name: x}} due to error: {error}}}, }}")
        return model_management_pb2.ReloadConfigResponse()

    def GetModelMetadata(self, request, context):
        reply = get_model_metadata_pb2.GetModelMetadataResponse()
        signatures = self.models[request.model_spec.name].signatures
        found = get_model_metadata_pb2.SignatureDefMap(signature_def=signatures)
        reply.metadata["signature_def"].Pack(found)
        return reply

    def Predict(self, request, context):
        return _predict(self.models[request.model_spec.name], request, 60)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--port", choices=["0"], required=True)
    parser.add_argument("--grpc_socket_path", required=True)
    server, stand_in = grpc.server(ThreadPoolExecutor(4)), StandIn()
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(stand_in, server)
    model_service_pb2_grpc.add_ModelServiceServicer_to_server(stand_in, server)
    server.add_insecure_port(f"unix:{parser.parse_known_args()[0].grpc_socket_path}")
    server.start()
    server.wait_for_termination()
