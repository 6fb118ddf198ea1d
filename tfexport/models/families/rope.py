"""A config's RoPE scaling and relative buckets, worked out in float32 as Transformers does."""

import math
from typing import Any

import numpy as np

from tfexport.models.families.base import refuse_setting
from tfexport.models.tuned.spec import Rope


def rope(config: Any, rotary_dim: int, layer_type: str | None = None) -> Rope:
    settings = config.rope_parameters.get(layer_type, config.rope_parameters)
    exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / np.float32(rotary_dim)
    periods = (float(settings["rope_theta"]) ** exponents.astype(float)).astype(np.float32)
    trained = settings.get("original_max_position_embeddings")
    factor = settings.get("factor") or (trained and config.max_position_embeddings / trained)
    scale = settings.get("attention_factor")
    match settings["rope_type"]:
        # Dynamic scaling starts only past the context window, which no row passes.
        case "default" | "dynamic":
            return Rope(_floats(1 / periods))
        case "linear":
            return Rope(_floats(1 / periods / factor))
        case "llama3":
            low, high = settings["low_freq_factor"], settings["high_freq_factor"]
            kept = np.clip((trained / (2 * math.pi * periods) - low) / (high - low), 0, 1)
            return Rope(_blend(periods, factor, kept))
        case "yarn":
            kept = _yarn_share(settings, rotary_dim, config.rope_parameters.get("truncate", True))
            return Rope(_blend(periods, factor, kept), scale or _yarn_scale(settings, factor))
        case "longrope":
            short, long = (
                _floats(1 / (np.array(settings[f"{length}_factor"], np.float32) * periods))
                for length in ("short", "long")
            )
            usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
            return Rope(short, scale or usual, long, trained)
        case other:
            refuse_setting("rope_type", other)


def _floats(values: np.ndarray) -> tuple[float, ...]:
    return tuple(values.astype(np.float32).tolist())


def _blend(periods: np.ndarray, factor: float, kept: np.ndarray) -> tuple[float, ...]:
    """Each frequency between its own, where `kept` is 1, and the slowed one."""
    return _floats(kept / periods + (1 - kept) / (factor * periods))


def _yarn_share(settings: dict[str, Any], rotary_dim: int, rounds: bool) -> np.ndarray:
    def pair_that_turns(times: float) -> float:
        period = settings["original_max_position_embeddings"] / (2 * math.pi * times)
        return rotary_dim / 2 * math.log(period, settings["rope_theta"])

    first = pair_that_turns(settings.get("beta_fast") or 32)
    last = pair_that_turns(settings.get("beta_slow") or 1)
    first, last = (math.floor(first), math.ceil(last)) if rounds else (first, last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    pairs = np.arange(rotary_dim // 2, dtype=np.float32)
    return 1 - np.clip((pairs - first) / ((last - first) or 0.001), 0, 1)


def _yarn_scale(settings: dict[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if (own := settings.get("mscale")) and (overall := settings.get("mscale_all_dim")):
        return (1 + growth * own) / (1 + growth * overall)
    return 1 + growth


def relative_buckets(count: int, max_distance: int, causal: bool) -> tuple[int, ...]:
    """T5's: one bucket for each near distance, and then ever wider ones."""
    ahead = np.arange(-max_distance, max_distance + 1)
    count, distance = (count, np.maximum(-ahead, 0)) if causal else (count // 2, np.abs(ahead))
    near = count // 2
    ratios = np.maximum(distance, near).astype(np.float32) / near
    # Through float64, since NumPy's own float32 logarithm can be a bit off at a bucket's edge.
    logs = np.log(ratios.astype(float)).astype(np.float32)
    far = near + (logs / math.log(max_distance / near) * (count - near)).astype(int)
    buckets = np.where(distance < near, distance, np.minimum(far, count - 1))
    return tuple((buckets + (0 if causal else count * (ahead > 0))).tolist())
