"""Tokenizes and continues texts over gRPC, with tensorflow-serving-api alone.

Usage: python grpc_client.py 127.0.0.1:8500 gpt2_base_en "Hello, my name is"
"""

import json
import sys

import grpc
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc


def predict(channel: grpc.Channel, model: str, signature: str, texts: list[str]) -> dict:
    request = predict_pb2.PredictRequest()
    request.model_spec.name, request.model_spec.signature_name = model, signature
    request.inputs["text"].CopyFrom(tf.make_tensor_proto(texts, tf.string))
    reply = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout=120)
    outputs = {name: tf.make_ndarray(tensor) for name, tensor in reply.outputs.items()}
    # A bad row does not fail the request, so always look at `error`.
    for row, error in enumerate(outputs["error"]):
        if error:
            sys.exit(f"Row {row}: {error.decode()}")
    return outputs


def main(endpoint: str, model: str, *texts: str) -> None:
    # gRPC refuses replies over 4 MiB by default.
    with grpc.insecure_channel(endpoint, [("grpc.max_receive_message_length", -1)]) as channel:
        tokens = predict(channel, model, "tokenize", list(texts))
        default = predict(channel, model, "serving_default", list(texts))
    for row, length in enumerate(tokens["length"]):
        result = {"token_ids": tokens["token_ids"][row, :length].tolist()}
        if "completion" in default:
            result["completion"] = default["completion"][row].decode()
        print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
