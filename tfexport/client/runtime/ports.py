"""Reads the inputs and outputs of any SavedModel's signatures, without loading it."""

from pathlib import Path
from typing import Any

from tensorflow.core.framework.types_pb2 import DataType
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel


def ports_of(folder: Path) -> dict[str, dict[str, dict[str, str]]]:
    """Returns, for each signature, the type and shape of each of its `inputs` and `outputs`."""

    def describe(info: Any) -> str:
        sizes = ", ".join("?" if d.size < 0 else str(d.size) for d in info.tensor_shape.dim)
        return f"{DataType.Name(info.dtype).removeprefix('DT_').lower()}[{sizes}]"

    def describe_all(tensors: Any) -> dict[str, str]:
        return {name: describe(info) for name, info in sorted(tensors.items())}

    graph = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0]
    return {
        name: {"inputs": describe_all(signature.inputs), "outputs": describe_all(signature.outputs)}
        for name, signature in sorted(graph.signature_def.items())
        if not name.startswith("__")
    }
