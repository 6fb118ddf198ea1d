"""Reads a textual-inversion file: vectors that were learned as new tokens of a text encoder."""

from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
import numpy as np
from safetensors import SafetensorError, safe_open

from tfexport.errors import InputError, brief
from tfexport.files import user_path
from tfexport.progress import count
from tfexport.tools.inspection.wording import quoted

# A tensor is usually named for its token, but not with these names. The first is what the Stable
# Diffusion web UIs call the one tensor, and the others occur in a file with one for each encoder.
_NOT_TOKENS = {"emb_params", "clip_l", "clip_g", "t5", "t5xxl"}
# `torch.save` writes a zip archive, and before that it wrote a bare pickle.
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
# A safetensors file starts with the length of its JSON header, in this many bytes.
_HEADER_LENGTH_BYTES = 8


@dataclass(frozen=True)
class TextualInversion:
    """This is the content of one textual-inversion file."""

    file: Path
    # This is the text that stands for the vectors in a prompt.
    token: str
    # Each tensor is float32 `[vectors, width]`, and has the name that it has in the file.
    tensors: dict[str, np.ndarray]

    def vectors(self, width: int, model: str) -> np.ndarray:
        """Returns the `[vectors, width]` tensor for a model whose embeddings have this width."""
        fitting = [name for name, tensor in self.tensors.items() if tensor.shape[1] == width]
        if len(fitting) > 1:
            raise InputError(
                f"{' and '.join(fitting)} in {self.file} both fit {model}. Save the one that you "
                "want in a file of its own."
            )
        if not fitting:
            widths = " and ".join(f"{tensor.shape[1]:,}" for tensor in self.tensors.values())
            raise InputError(
                f"The vectors in {self.file} have {widths} dimensions, and the embeddings of "
                f"{model} have {width:,}. Give the model that they were trained for: 768 is "
                "Stable Diffusion 1, 1,024 is version 2, and 1,280 is SDXL's text_encoder_2."
            )
        return self.tensors[fitting[0]]


def read_textual_inversion(file: Path) -> TextualInversion:
    """Reads a safetensors file, and refuses one that is not a textual inversion."""
    file = user_path(file)
    if not file.is_file():
        raise InputError(f"There is no file {file}. Give --embedding a .safetensors file.")
    try:
        with safe_open(file, "np") as opened:
            names = list(opened.keys())
            has_one_per_encoder = bool(names) and set(names) <= _NOT_TOKENS
            if len(names) != 1 and not has_one_per_encoder:
                raise InputError(
                    f"{file} holds {count(len(names), 'tensor')}, so it is not a textual "
                    "inversion, which has one, or clip_l and clip_g. It may be a LoRA or a model."
                )
            for name in names:
                stored = opened.get_slice(name)
                _check_tensor(f"{quoted(name)} in {file}", stored.get_dtype(), stored.get_shape())
            tensors = {n: np.atleast_2d(opened.get_tensor(n)).astype(np.float32) for n in names}
    except OSError as error:
        raise InputError(f"Cannot read {file}: {brief(error)}. Check its permissions.") from error
    except SafetensorError as error:
        raise InputError(_why_unreadable(file, error)) from error
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise InputError(
            f"{file} holds NaN or infinity, so its training diverged. Give an earlier checkpoint."
        )
    # The web UIs call an embedding by its file's name.
    is_named = names[0].strip() and names[0] not in _NOT_TOKENS
    return TextualInversion(file, names[0] if is_named else file.stem, tensors)


def _check_tensor(description: str, dtype: str, shape: list[int]) -> None:
    if dtype not in ("F64", "F32", "F16", "BF16"):
        raise InputError(
            f"{description} has the type {dtype}. Save it as float32, float16 or bfloat16."
        )
    if len(shape) not in (1, 2) or 0 in shape:
        raise InputError(f"{description} has the shape {shape}. Save it as [vectors, width].")


def _why_unreadable(file: Path, error: SafetensorError) -> str:
    with file.open("rb") as opened:
        start = opened.read(_HEADER_LENGTH_BYTES + 1)
    # A safetensors header opens with a brace, after a length that may look like anything.
    if start.startswith(_PICKLE_STARTS) and not start.endswith(b"{"):
        return (
            f"{file} is pickled. tfexport reads safetensors only, since loading a pickle can run "
            "any code. Download its .safetensors form, or convert a file that you trust."
        )
    return f"{file} is not a whole safetensors file: {brief(error)}. Save or download it again."
