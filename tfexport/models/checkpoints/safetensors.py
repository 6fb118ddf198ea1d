"""Opens safetensors files as lazy float32 weights."""

import tempfile
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import IO

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from tfexport.errors import InputError, UnsupportedError, VerificationError, brief
from tfexport.files import read_json
from tfexport.models.tuned.weights import LazyWeight
from tfexport.ops.buffers import aligned_array
from tfexport.progress import step
from tfexport.subprocesses import Subprocess

READ_PICKLES = (
    "Convert the weights to safetensors, as `save_pretrained` does. To have PyTorch read a "
    "pytorch_model.bin safely, run in tfexport's folder: pip install '.[torch]'."
)
_PICKLE_PATTERNS = ("*model*.bin", "*.pt", "*.pth", "*.ckpt")
# Diffusers puts a variant into the file name of half-precision weights.
_VARIANTS = ("", ".fp16", ".bf16")
_FLOAT_DTYPES = {
    "F64": np.float32,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
}
# This many values are read at once, which is few enough that the allocator reuses their memory.
_CHUNK_VALUES = 2**20


class NoSafetensorsError(UnsupportedError):
    """A folder has its weights only as pickles, or has none."""


def weight_files(folder: Path, stem: str = "model") -> list[Path]:
    """Returns the folder's one safetensors file, or the shards that its index lists."""
    for variant in _VARIANTS:
        if (file := folder / f"{stem}{variant}.safetensors").is_file():
            return [file]
        if index := read_json(folder / f"{stem}.safetensors.index{variant}.json"):
            shard_names = set(index.get("weight_map", {}).values())
            return [folder / name for name in sorted(shard_names)]
    if (pickles := _pickles(folder, stem)) and find_spec("torch"):
        return [Path(_converted(file, file.stat().st_mtime_ns).name) for file in pickles]
    pickled = [file.name for pattern in _PICKLE_PATTERNS for file in folder.glob(pattern)]
    contents = f"only pickled weights ({pickled[0]})" if pickled else f"no {stem}.safetensors"
    raise NoSafetensorsError(
        f"{folder} has {contents}.", f"{READ_PICKLES} Or use --tokenizer-only."
    )


def _pickles(folder: Path, stem: str) -> list[Path]:
    """Returns the file that `torch.save` wrote for Transformers or PEFT, or its shards."""
    file = folder / ("pytorch_model.bin" if stem == "model" else f"{stem}.bin")
    index = read_json(file.with_suffix(".bin.index.json"))
    shard_names = sorted(set(index.get("weight_map", {}).values()))
    return [file] if file.is_file() else [folder / name for name in shard_names]


@cache
def _converted(file: Path, modified: int) -> IO[bytes]:
    """Returns a safetensors copy of a pickle, which lasts as long as this process."""
    step(f"Reading {file.name}")
    # The cache holds the file open, and so keeps it.
    copy = tempfile.NamedTemporaryFile(suffix=".safetensors")  # noqa: SIM115
    with Subprocess("tfexport.models.checkpoints.unpickling") as child:
        try:
            child.ask("PyTorch's weights-only reader", "convert", file, Path(copy.name))
        except VerificationError as error:
            raise InputError(
                f"Cannot read {file}, since {error}",
                "A pickle that holds more than tensors is never loaded, as it could run any code. "
                "Save the model with `save_pretrained`.",
            ) from error
    return copy


def open_weights(file: Path) -> dict[str, LazyWeight]:
    """Returns each tensor of a file by its key. Only the header is read now."""
    try:
        with safe_open(file, "np") as opened:
            keys = opened.keys()
            shapes = {key: tuple(opened.get_slice(key).get_shape()) for key in keys}
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"Cannot read {file}: {brief(error)}.", "Save or download it again."
        ) from error
    return {key: LazyWeight(shape, (partial(_read, file, key),)) for key, shape in shapes.items()}


def _read(file: Path, key: str) -> np.ndarray:
    """Returns one tensor in its stored shape, and in its stored type if that is narrow."""
    # The file is opened for each tensor, or the pages that it maps would add up to all of it.
    with safe_open(file, "np") as opened:
        stored = opened.get_slice(key)
        if (dtype := stored.get_dtype()) not in _FLOAT_DTYPES:
            raise UnsupportedError(
                f"{key} in {file} is quantized to {dtype}.", "Give the model's float weights."
            )
        array = aligned_array(stored.get_shape(), _FLOAT_DTYPES[dtype])
        if array.size <= _CHUNK_VALUES:
            array[...] = opened.get_tensor(key)
            return array
        chunk_rows = max(_CHUNK_VALUES // array[0].size, 1)
        for start in range(0, len(array), chunk_rows):
            end = min(start + chunk_rows, len(array))
            array[start:end] = stored[start:end]
        return array
