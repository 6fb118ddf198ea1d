"""Turns pickled weights into safetensors, in a process that has PyTorch."""

from pathlib import Path

import torch
from safetensors.torch import save_file


class Worker:
    """The exporting process calls this through a `Subprocess`."""

    def convert(self, pickled: Path, target: Path) -> None:
        """Reads only tensors and plain containers, so that no code of the file's can run."""
        tensors = torch.load(pickled, map_location="cpu", weights_only=True)
        # Tied weights share their memory in a pickle, which safetensors does not allow.
        seen = set()
        for name, tensor in tensors.items():
            storage = tensor.untyped_storage().data_ptr()
            tensors[name] = tensor.contiguous().clone() if storage in seen else tensor.contiguous()
            seen.add(storage)
        save_file(dict(tensors), target, {"format": "pt"})
