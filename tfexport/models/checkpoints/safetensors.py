"""Safetensors files as lazy float32 weights."""

from functools import partial
from pathlib import Path

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
import numpy as np
from safetensors import SafetensorError, safe_open

from tfexport.errors import InputError, UnsupportedError, brief
from tfexport.files import read_json
from tfexport.models.tuned.weights import LazyWeight
from tfexport.ops.buffers import aligned_array

_PICKLED = ("*model*.bin", "*.pt", "*.pth", "*.ckpt")
# Diffusers names half-precision weights as a variant.
_VARIANTS = ("", ".fp16", ".bf16")
# Values read at once: few enough that the allocator reuses their memory.
_PIECE = 2**20


def weight_files(folder: Path, stem: str = "model") -> list[Path]:
    """One file, or the shards that an index lists."""
    for variant in _VARIANTS:
        if (file := folder / f"{stem}{variant}.safetensors").is_file():
            return [file]
        if index := read_json(folder / f"{stem}.safetensors.index{variant}.json"):
            return [folder / name for name in sorted({*index.get("weight_map", {}).values()})]
    pickled = [file.name for pattern in _PICKLED for file in folder.glob(pattern)]
    found = f"has only pickled weights ({pickled[0]})" if pickled else f"has no {stem}.safetensors"
    raise UnsupportedError(
        f"{folder} {found}. tfexport reads safetensors only, since loading a pickle can run any "
        "code. Convert the weights, as `save_pretrained` does, or use --tokenizer-only."
    )


def open_weights(file: Path) -> dict[str, LazyWeight]:
    try:
        with safe_open(file, "np") as opened:
            shapes = {key: opened.get_slice(key).get_shape() for key in opened.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"Cannot read {file}: {brief(error)}. Save or download it again."
        ) from error
    return {key: LazyWeight(tuple(s), (partial(_read, file, key),)) for key, s in shapes.items()}


def _read(file: Path, key: str) -> np.ndarray:
    # Opened for each tensor, or the pages that it maps would add up to the whole file.
    with safe_open(file, "np") as opened:
        stored = opened.get_slice(key)
        if (kind := stored.get_dtype()) not in ("F64", "F32", "F16", "BF16"):
            raise UnsupportedError(
                f"{key} in {file} is quantized to {kind}. Give the model's float weights."
            )
        whole = aligned_array(stored.get_shape())
        if whole.size <= _PIECE:
            whole[...] = opened.get_tensor(key)
            return whole
        rows = max(_PIECE // whole[0].size, 1)
        for start in range(0, len(whole), rows):
            whole[start : start + rows] = stored[start : min(start + rows, len(whole))]
        return whole
