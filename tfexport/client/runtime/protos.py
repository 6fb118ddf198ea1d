"""Converts NumPy arrays to and from TF-Serving's messages."""

import math

import numpy as np
from tensorflow.core.framework import tensor_pb2, types_pb2
from tensorflow_serving.apis import predict_pb2

from tfexport.format.payloads import Tensors

# Each dtype that REST also carries: its NumPy type and its typed field.
DTYPES: dict[int, tuple[type, str]] = {
    types_pb2.DT_STRING: (object, "string_val"),
    types_pb2.DT_BOOL: (np.bool_, "bool_val"),
    types_pb2.DT_FLOAT: (np.float32, "float_val"),
    types_pb2.DT_DOUBLE: (np.float64, "double_val"),
    types_pb2.DT_INT8: (np.int8, "int_val"),
    types_pb2.DT_UINT8: (np.uint8, "int_val"),
    types_pb2.DT_INT16: (np.int16, "int_val"),
    types_pb2.DT_INT32: (np.int32, "int_val"),
    types_pb2.DT_INT64: (np.int64, "int64_val"),
    types_pb2.DT_UINT32: (np.uint32, "uint32_val"),
    types_pb2.DT_UINT64: (np.uint64, "uint64_val"),
}
_PROTO_DTYPES = {np.dtype(numpy_type): code for code, (numpy_type, _) in DTYPES.items()}
_VALUES_PER_SLICE = 2**16


def fill_proto(proto: tensor_pb2.TensorProto, array: np.ndarray) -> None:
    """Writes an array of any shape into the typed fields of `proto`, as TF-Serving does."""
    proto.dtype = _PROTO_DTYPES[array.dtype]
    proto.tensor_shape.SetInParent()
    for size in array.shape:
        proto.tensor_shape.dim.add(size=size)
    _, field_name = DTYPES[proto.dtype]
    field = getattr(proto, field_name)
    flat = array.ravel()
    # The values go in slices, since Python's own take eight times the memory.
    for start in range(0, flat.size, _VALUES_PER_SLICE):
        field.extend(flat[start : start + _VALUES_PER_SLICE].tolist())


def shape_of(proto: tensor_pb2.TensorProto) -> list[int]:
    """Returns the shape that a tensor message declares."""
    return [dim.size for dim in proto.tensor_shape.dim]


def to_array(proto: tensor_pb2.TensorProto) -> np.ndarray:
    """Returns a tensor message as an array of the shape that it declares.

    It raises `ValueError` for a message that does not describe a tensor.
    """
    shape = shape_of(proto)
    if proto.dtype not in DTYPES or min(shape, default=0) < 0:
        raise ValueError("unsupported dtype or shape")
    numpy_type, field = DTYPES[proto.dtype]
    if proto.tensor_content:
        return np.frombuffer(proto.tensor_content, numpy_type).reshape(shape)
    size = math.prod(shape)
    values: np.ndarray = np.array(getattr(proto, field)[:size], numpy_type)
    if len(values) < size:
        # TensorFlow repeats the last value, or with none, the zero of the type.
        filler = values[-1:] if len(values) else np.array([b"" if numpy_type is object else 0])
        values = np.concatenate([values, np.repeat(filler.astype(numpy_type), size - len(values))])
    return values.reshape(shape)


def predict_request(signature: str, tensors: Tensors) -> predict_pb2.PredictRequest:
    """Returns a request with these inputs, `[rows, ...]`. It does not yet name a model."""
    request = predict_pb2.PredictRequest()
    request.model_spec.signature_name = signature
    for name, array in tensors.items():
        fill_proto(request.inputs[name], array)
    return request
