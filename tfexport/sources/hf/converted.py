"""Reads a Hugging Face folder as KerasHub's converter does, which is what `hf://…` asks for."""

import math
from dataclasses import fields, is_dataclass
from typing import Any

from tfexport.errors import UnsupportedError
from tfexport.models.checkpoints.checkpoint import Checkpoint
from tfexport.models.families.base import Architecture, UnfollowedSettingError
from tfexport.models.kerashub.conversion import converted_backbone
from tfexport.models.tuned.weights import LazyWeight, Model
from tfexport.sources.hf.repo import HFRepo
from tfexport.sources.keras.preset import keras_hub_loading

_MATCH_ORIGINAL = "Use --match original, which follows Transformers."
# KerasHub folds RoBERTa's token type and first positions into one table, to the same effect.
_NOT_COMPARED = ("positions", "segments", "uncounted_id", "classifier", "sentence", "token_head")
# Two settings that are floats count as equal within this relative tolerance.
_SETTING_TOLERANCE = 1e-5


def keras_hub_backbone(repo: HFRepo, checkpoint: Checkpoint) -> Any:
    """Returns the backbone that KerasHub's converter makes of the checkpoint."""
    used = repo.location.used
    if repo.adapter:
        raise UnsupportedError(
            f"{used} has a LoRA adapter, which KerasHub would ignore.", _MATCH_ORIGINAL
        )
    with keras_hub_loading(f"the model of {used}", _MATCH_ORIGINAL):
        return converted_backbone(repo.raw_config, checkpoint)


def departure_cautions(
    converted: Model, architecture: Architecture, config: Any, checkpoint: Checkpoint
) -> tuple[str, ...]:
    """Returns a caution if KerasHub's conversion has ignored some of the config."""
    try:
        ignored = differences(architecture.from_transformers(config, checkpoint), converted)
    except UnfollowedSettingError as error:
        ignored = [error.setting]
    if not ignored:
        return ()
    text = "This export follows KerasHub's model, which departs from config.json in its"
    return (f"{text} {', '.join(ignored)}. {_MATCH_ORIGINAL}",)


def differences(a: Any, b: Any, name: str = "") -> list[str]:
    """Returns the names of the settings and the shapes in which two lazy models differ.

    It descends into their parts, and `name` is that of the field which holds `a` and `b`.
    """
    if isinstance(a, LazyWeight) and isinstance(b, LazyWeight):
        return [] if a.shape == b.shape else [name]
    if isinstance(a, float) and isinstance(b, int | float):
        return [] if math.isclose(a, b, rel_tol=_SETTING_TOLERANCE) else [name]
    names = [field.name for field in fields(a)] if is_dataclass(a) else getattr(a, "_fields", ())
    if names and type(a) is type(b):
        parts = [(getattr(a, n), getattr(b, n), n) for n in names if n not in _NOT_COMPARED]
    elif isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        parts = [(x, y, name) for x, y in zip(a, b, strict=True)]
    else:
        return [] if a == b else [name]
    differing = [difference for part in parts for difference in differences(*part)]
    if isinstance(a, Model) and _is_tied(a) != _is_tied(b):
        differing.append("tied embeddings")
    return list(dict.fromkeys(differing))


def _is_tied(model: Model) -> bool:
    return bool(model.lm_head and model.lm_head.kernel is model.body.tokens)
