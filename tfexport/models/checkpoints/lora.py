"""A PEFT LoRA adapter, merged into each weight as it is read."""

import math
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tfexport.errors import UnsupportedError
from tfexport.files import read_json
from tfexport.models.checkpoints.safetensors import open_weights, weight_files
from tfexport.models.tuned.weights import LazyWeight

ADAPTER_CONFIG = "adapter_config.json"

# Settings that are followed, or that change nothing once the adapter is trained. Any other must
# be off: PEFT keeps adding variants, and each has a forward pass of its own.
_KNOWN = frozenset(
    [
        *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "revision"),
        *("base_model_name_or_path", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern"),
        *("alpha_pattern", "target_modules", "exclude_modules", "layers_to_transform", "bias"),
        *("layers_pattern", "modules_to_save", "fan_in_fan_out", "lora_dropout", "eva_config"),
        *("init_lora_weights", "megatron_core", "qalora_group_size", "runtime_config"),
        *("unsloth_fixed", "enable_lora", "merge_weights"),
    ]
)
# The others, such as PiSSA, rewrite the base model's weights as the adapter loads.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")


class Adapter:
    def __init__(self, folder: Path, fetch: Callable[[], object]) -> None:
        """`fetch` downloads the weights into `folder`."""
        self.folder, self._fetch = folder, fetch
        self.config = read_json(folder / ADAPTER_CONFIG)
        # By the name of the weight that they change.
        self._factors: dict[str, dict[str, LazyWeight]] = {}
        self._replacements: dict[str, LazyWeight] = {}
        self._modules: dict[str, str] = {}

    def require_mergeable(self) -> None:
        config = self.config
        odd = [key for key, value in config.items() if value and key not in _KNOWN]
        odd += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_STARTS)
        if key := "peft_type" if config.get("peft_type") != "LORA" else next(iter(odd), None):
            self._refuse(f"{key}={config.get(key)!r}")

    def _refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(
            f"The adapter in {self.folder} has {what}, which tfexport cannot merge. Merge it with "
            "PEFT's `merge_and_unload()`, save that model, and export it."
        )

    def open(self, short: Callable[[str], str]) -> dict[str, LazyWeight]:
        """Reads the file, and returns what it holds of the base model, such as resized tables."""
        self._fetch()
        (file, *_), base = weight_files(self.folder, "adapter_model"), {}
        copied = tuple(self.config.get("modules_to_save") or ())
        for key, weight in open_weights(file).items():
            # With bias="all", PEFT also saves these second copies, and does not load them.
            if re.search(r"\.(original_module|modules_to_save)\.", key):
                continue
            key = re.sub(r"^base_model\.model\.|\.base_layer", "", key)
            if found := _FACTOR.fullmatch(key):
                self._modules[name := short(f"{found[1]}.weight")] = found[1]
                self._factors.setdefault(name, {})[found[2]] = weight
            elif ".lora_" in key:
                self._refuse(f"the tensor {key}")
            elif key.rpartition(".")[0].endswith(copied):
                self._replacements[short(key)] = weight
            else:
                base[short(key)] = weight
        return base

    def changes(self, *names: str) -> bool:
        return any(name in self._factors or name in self._replacements for name in names)

    def require_within(self, names: Collection[str]) -> None:
        for name in sorted({*self._factors, *self._replacements} - {*names}):
            self._refuse(f"weights for {name}, which is not in its base model")

    def merged(self, name: str, base: LazyWeight | None, is_transposed: bool) -> LazyWeight | None:
        weight = self._replacements.get(name, base)
        if not weight or not (factors := self._factors.get(name)):
            return weight
        is_table = "embedding_A" in factors
        down, up = (factors.get("embedding_" * is_table + letter) for letter in "AB")
        is_transposed |= is_table
        shape = weight.shape[::-1] if is_transposed else weight.shape
        if not (down and up) or (up.shape[0], *down.shape[1:]) != shape:
            self._refuse(f"factors for {name} that do not fit its base model's {shape}")
        if (magnitude := factors.get("magnitude_vector")) and is_table:
            self._refuse(f"DoRA on the embedding {name}")
        scale = self._scale(self._modules[name], rank=down.shape[0])

        def read() -> np.ndarray:
            value = weight.numpy().T if is_transposed else weight.numpy()
            value = value + (up.numpy() @ down.numpy()) * np.float32(scale)
            if magnitude:
                value *= magnitude.numpy()[:, None] / np.linalg.norm(value, axis=1, keepdims=True)
            return value.T if is_transposed else value

        return LazyWeight(weight.shape, (read,))

    def _scale(self, module: str, rank: int) -> float:
        patterns: dict[str, Any] = self.config.get("alpha_pattern") or {}
        own = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(own, self.config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
