"""Calls an export over gRPC, REST or from its folder. Only gRPC and a folder load TensorFlow."""
