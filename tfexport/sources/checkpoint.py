"""The safetensors files of a Hugging Face folder, read as float32 without PyTorch."""

from pathlib import Path

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
import numpy as np
from safetensors import SafetensorError, safe_open

from tfexport.errors import InputError, UnsupportedError, brief
from tfexport.sources.files import read_json

_PICKLED = ("*.bin", "*.pt", "*.pth", "*.ckpt")
# Diffusers names half-precision weights as a variant.
_VARIANTS = ("", ".fp16", ".bf16")
# The first BERT checkpoints kept TensorFlow's names.
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._homes: dict[str, tuple[Path, str]] = {}
        for file in _files(folder):
            try:
                with safe_open(file, "np") as opened:
                    self._homes |= {_modern(key): (file, key) for key in opened.keys()}  # noqa: SIM118
            except (SafetensorError, OSError) as error:
                raise InputError(
                    f"Cannot read {file}: {brief(error)}. Save or download it again."
                ) from error

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def prefix_of(self, name: str) -> str:
        """What goes before `name` here: a model with a head keeps its body under a prefix."""
        found = [key for key in self._homes if key == name or key.endswith(f".{name}")]
        return min(found, key=len, default=name).removesuffix(name)

    def tensor(self, name: str, *shape: int | None) -> np.ndarray:
        """`shape` is what the config implies, with None for a size that it leaves open."""
        if name not in self._homes:
            raise InputError(
                f"The weights in {self.folder} have no {name}, which its config.json calls for. "
                "Save or download the model again."
            )
        file, key = self._homes[name]
        with safe_open(file, "np") as opened:
            if (kind := opened.get_slice(key).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
                raise UnsupportedError(
                    f"{name} in {file} is quantized to {kind}. Give the model's float weights."
                )
            value = np.asarray(opened.get_tensor(key), np.float32)
        sizes = zip(shape, value.shape, strict=False)
        if value.ndim != len(shape) or any(wanted not in (None, got) for wanted, got in sizes):
            raise InputError(
                f"{name} in {file} has the shape {value.shape}, which does not fit config.json. "
                "Save or download the model again."
            )
        return value


def _modern(key: str) -> str:
    for old, new in _OLD_NAMES.items():
        key = key.replace(old, new)
    return key


def _files(folder: Path) -> list[Path]:
    for variant in _VARIANTS:
        if (file := folder / f"model{variant}.safetensors").is_file():
            return [file]
        if index := read_json(folder / f"model.safetensors.index{variant}.json"):
            return [folder / name for name in sorted({*index.get("weight_map", {}).values()})]
    pickled = [file.name for pattern in _PICKLED for file in folder.glob(pattern)]
    found = f"has only pickled weights ({pickled[0]})" if pickled else "has no model.safetensors"
    raise UnsupportedError(
        f"{folder} {found}. tfexport reads safetensors only, since loading a pickle can run any "
        "code. Convert the weights, as Transformers' `save_pretrained` does."
    )
