"""Works out a config's RoPE frequencies and T5's buckets, in float32 as Transformers does."""

import math
from typing import Any

import numpy as np

from tfexport.models.families.base import refuse_setting
from tfexport.models.tuned.spec import Rope

# These are Transformers' defaults for YaRN. A pair of features that rotates more than `beta_fast`
# times in the trained length is not scaled, and one that rotates less than `beta_slow` times is
# scaled in full.
_YARN_BETA_FAST = 32
_YARN_BETA_SLOW = 1
# YaRN's ramp gets this width where it would have none, to avoid a division by zero.
_YARN_MIN_RAMP = 0.001
# YaRN's attention factor grows by this much with the logarithm of the scaling factor.
_YARN_SCALE_SLOPE = 0.1


def rope(config: Any, rotary_dim: int, layer_type: str | None = None) -> Rope:
    """Returns the RoPE of a layer that rotates the first `rotary_dim` features of each head.

    `layer_type` chooses among the `rope_parameters` of a config that has a set for each type.
    """
    parameters = config.rope_parameters.get(layer_type, config.rope_parameters)
    exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / np.float32(rotary_dim)
    # Each pair of features takes this many positions to rotate by one radian.
    timescales = (float(parameters["rope_theta"]) ** exponents.astype(float)).astype(np.float32)
    trained_length = parameters.get("original_max_position_embeddings")
    factor = parameters.get("factor")
    if not factor and trained_length:
        factor = config.max_position_embeddings / trained_length
    attention_factor = parameters.get("attention_factor")
    match parameters["rope_type"]:
        # Dynamic scaling starts only past the context window, which no row passes.
        case "default" | "dynamic":
            return Rope(_floats(1 / timescales))
        case "linear":
            return Rope(_floats(1 / timescales / factor))
        case "llama3":
            low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
            rotations = trained_length / (2 * math.pi * timescales)
            unscaled_share = np.clip((rotations - low) / (high - low), 0, 1)
            return Rope(_blend(timescales, factor, unscaled_share))
        case "yarn":
            truncate = config.rope_parameters.get("truncate", True)
            unscaled_share = _yarn_unscaled_share(parameters, rotary_dim, truncate)
            frequencies = _blend(timescales, factor, unscaled_share)
            return Rope(frequencies, attention_factor or _yarn_attention_factor(parameters, factor))
        case "longrope":
            short = _floats(1 / (np.array(parameters["short_factor"], np.float32) * timescales))
            long = _floats(1 / (np.array(parameters["long_factor"], np.float32) * timescales))
            default_factor = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained_length))
            return Rope(short, attention_factor or default_factor, long, trained_length)
        case other:
            refuse_setting("rope_type", other)


def _floats(values: np.ndarray) -> tuple[float, ...]:
    """Returns `values` `[pairs]`, rounded to float32, as a tuple."""
    return tuple(values.astype(np.float32).tolist())


def _blend(timescales: np.ndarray, factor: float, unscaled_share: np.ndarray) -> tuple[float, ...]:
    """Returns each pair's frequency, as a mix of its unscaled one and that divided by `factor`.

    `timescales` and `unscaled_share` are `[pairs]`. A share of 1 leaves a frequency as it is.
    """
    return _floats(unscaled_share / timescales + (1 - unscaled_share) / (factor * timescales))


def _yarn_unscaled_share(parameters: dict[str, Any], rotary_dim: int, truncate: bool) -> np.ndarray:
    """Returns `[rotary_dim // 2]` shares, which ramp from 1 for fast pairs to 0 for slow ones."""

    def pair_that_rotates(times: float) -> float:
        timescale = parameters["original_max_position_embeddings"] / (2 * math.pi * times)
        return rotary_dim / 2 * math.log(timescale, parameters["rope_theta"])

    start = pair_that_rotates(parameters.get("beta_fast") or _YARN_BETA_FAST)
    end = pair_that_rotates(parameters.get("beta_slow") or _YARN_BETA_SLOW)
    if truncate:
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, rotary_dim - 1)
    pairs = np.arange(rotary_dim // 2, dtype=np.float32)
    return 1 - np.clip((pairs - start) / ((end - start) or _YARN_MIN_RAMP), 0, 1)


def _yarn_attention_factor(parameters: dict[str, Any], factor: float) -> float:
    """Returns what multiplies YaRN's sines and cosines, for a config that does not say."""
    growth = _YARN_SCALE_SLOPE * math.log(max(factor, 1))
    mscale = parameters.get("mscale")
    mscale_all_dim = parameters.get("mscale_all_dim")
    if mscale and mscale_all_dim:
        return (1 + growth * mscale) / (1 + growth * mscale_all_dim)
    return 1 + growth


def relative_buckets(num_buckets: int, max_distance: int, causal: bool) -> tuple[int, ...]:
    """Returns T5's bucket for each relative position from `-max_distance` to `max_distance`.

    A relative position is the key's less the query's. Each near distance has a bucket of its own,
    and the buckets after those get ever wider.
    """
    relative_positions = np.arange(-max_distance, max_distance + 1)
    if causal:
        distances = np.maximum(-relative_positions, 0)
    else:
        # Each direction gets half of the buckets.
        num_buckets //= 2
        distances = np.abs(relative_positions)
    num_exact = num_buckets // 2
    ratios = np.maximum(distances, num_exact).astype(np.float32) / num_exact
    # This goes through float64, since NumPy's float32 logarithm can be off at a bucket's edge.
    logs = np.log(ratios.astype(float)).astype(np.float32)
    steps = logs / math.log(max_distance / num_exact) * (num_buckets - num_exact)
    far_buckets = np.minimum(num_exact + steps.astype(int), num_buckets - 1)
    buckets = np.where(distances < num_exact, distances, far_buckets)
    if not causal:
        buckets = np.where(relative_positions > 0, buckets + num_buckets, buckets)
    return tuple(buckets.tolist())
