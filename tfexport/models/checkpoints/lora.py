"""Merges a PEFT LoRA adapter into each weight as it is read."""

import math
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NoReturn

import numpy as np

from tfexport.errors import UnsupportedError
from tfexport.files import read_json
from tfexport.models.checkpoints.safetensors import open_weights, weight_files
from tfexport.models.tuned.weights import LazyWeight

ADAPTER_CONFIG = "adapter_config.json"

# These settings are followed, or change nothing once the adapter is trained. Any other must be
# off, since PEFT keeps adding variants, and each has a forward pass of its own.
_KNOWN_SETTINGS = frozenset(
    [
        "peft_type",
        "peft_version",
        "task_type",
        "auto_mapping",
        "inference_mode",
        "revision",
        "base_model_name_or_path",
        "r",
        "lora_alpha",
        "use_rslora",
        "use_dora",
        "rank_pattern",
        "alpha_pattern",
        "target_modules",
        "exclude_modules",
        "layers_to_transform",
        "bias",
        "layers_pattern",
        "modules_to_save",
        "fan_in_fan_out",
        "lora_dropout",
        "eva_config",
        "init_lora_weights",
        "megatron_core",
        "qalora_group_size",
        "runtime_config",
        "unsloth_fixed",
        "enable_lora",
        "merge_weights",
    ]
)
# These values of `init_lora_weights` leave the base model alone. The others, such as PiSSA, rewrite
# its weights as the adapter loads.
_MERGEABLE_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
# This is PEFT's default for `lora_alpha`.
_DEFAULT_ALPHA = 8
# This matches the key of a low-rank factor, or of DoRA's magnitudes.
_FACTOR_KEY = re.compile(
    r"(?P<module>.*)\.lora_(?P<factor>A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?"
)


class Adapter:
    """An adapter holds a folder's LoRA or DoRA updates, and the modules that it replaces whole.

    `fetch` downloads the weights into `folder`, which must already have the adapter's config.
    """

    def __init__(self, folder: Path, fetch: Callable[[], object]) -> None:
        self.folder = folder
        self.config = read_json(folder / ADAPTER_CONFIG)
        self._fetch = fetch
        # `open` fills these three. Each is keyed by the name of the weight that is changed.
        self._factors: dict[str, dict[str, LazyWeight]] = {}
        self._replacements: dict[str, LazyWeight] = {}
        # These are PEFT's full names for the modules, which `alpha_pattern` is matched against.
        self._module_names: dict[str, str] = {}

    def require_mergeable(self) -> None:
        """Refuses a config that asks for anything but plain LoRA, rsLoRA or DoRA."""
        if self.config.get("peft_type") != "LORA":
            self._refuse_setting("peft_type")
        for name, value in self.config.items():
            if value and name not in _KNOWN_SETTINGS:
                self._refuse_setting(name)
        if self.config.get("init_lora_weights", True) not in _MERGEABLE_INITIALIZATIONS:
            self._refuse_setting("init_lora_weights")

    def _refuse_setting(self, name: str) -> NoReturn:
        self._refuse(f"{name}={self.config.get(name)!r}")

    def _refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(
            f"The adapter in {self.folder} has {what}, which tfexport cannot merge.",
            "Merge it with PEFT's `merge_and_unload()`, save that model, and export it.",
        )

    def open(self, canonical_name: Callable[[str], str]) -> dict[str, LazyWeight]:
        """Indexes the file, and returns its tensors of the base model, such as resized embeddings.

        `canonical_name` turns a key of the base model into the name that `merged` will be given.
        """
        self._fetch()
        file, *_ = weight_files(self.folder, "adapter_model")
        modules_to_save = tuple(self.config.get("modules_to_save") or ())
        base_weights = {}
        for key, weight in open_weights(file).items():
            # With bias="all", PEFT also saves these second copies, and does not load them.
            if re.search(r"\.(original_module|modules_to_save)\.", key):
                continue
            key = re.sub(r"^base_model\.model\.|\.base_layer", "", key)
            if match := _FACTOR_KEY.fullmatch(key):
                name = canonical_name(f"{match['module']}.weight")
                self._module_names[name] = match["module"]
                self._factors.setdefault(name, {})[match["factor"]] = weight
            elif ".lora_" in key:
                self._refuse(f"the tensor {key}")
            elif key.rpartition(".")[0].endswith(modules_to_save):
                self._replacements[canonical_name(key)] = weight
            else:
                base_weights[canonical_name(key)] = weight
        return base_weights

    def changes(self, *names: str) -> bool:
        """Tells whether the adapter updates or replaces any of these weights."""
        return any(name in self._factors or name in self._replacements for name in names)

    def require_within(self, names: Collection[str]) -> None:
        """Refuses the adapter if it changes a weight that is not among `names`."""
        if unknown := {*self._factors, *self._replacements} - set(names):
            self._refuse(f"weights for {min(unknown)}, which is not in its base model")

    def merged(self, name: str, base: LazyWeight | None, is_transposed: bool) -> LazyWeight | None:
        """Returns the weight `base`, or its replacement, plus any low-rank update for `name`.

        An updated weight keeps its shape. That is `[outputs, inputs]`, or `[inputs, outputs]` for
        embeddings and where it `is_transposed`.
        """
        weight = self._replacements.get(name, base)
        factors = self._factors.get(name)
        if not weight or not factors:
            return weight
        is_embedding = "embedding_A" in factors
        # `lora_a` is `[rank, inputs]`, and `lora_b` is `[outputs, rank]`.
        lora_a = factors.get("embedding_A" if is_embedding else "A")
        lora_b = factors.get("embedding_B" if is_embedding else "B")
        is_transposed = is_transposed or is_embedding
        shape = weight.shape[::-1] if is_transposed else weight.shape
        if not (lora_a and lora_b) or (lora_b.shape[0], *lora_a.shape[1:]) != shape:
            self._refuse(f"factors for {name} that do not fit its base model's {shape}")
        # DoRA gives each output's row this length, `[outputs]`.
        magnitude = factors.get("magnitude_vector")
        if magnitude and is_embedding:
            self._refuse(f"DoRA on the embedding {name}")
        scale = self._alpha(self._module_names[name]) / self._rank_divisor(lora_a.shape[0])

        def read() -> np.ndarray:
            value = weight.numpy().T if is_transposed else weight.numpy()
            value = value + (lora_b.numpy() @ lora_a.numpy()) * np.float32(scale)
            if magnitude:
                value *= magnitude.numpy()[:, None] / np.linalg.norm(value, axis=1, keepdims=True)
            return value.T if is_transposed else value

        return LazyWeight(weight.shape, (read,))

    def _alpha(self, module_name: str) -> float:
        """Returns the alpha of the first `alpha_pattern` that matches, or else `lora_alpha`."""
        for pattern, alpha in (self.config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module_name):
                return alpha
        return self.config.get("lora_alpha", _DEFAULT_ALPHA)

    def _rank_divisor(self, rank: int) -> float:
        return math.sqrt(rank) if self.config.get("use_rslora") else rank
