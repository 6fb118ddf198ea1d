"""Reads from a model's config how long a row may be, and where a longer row is run otherwise."""

from typing import Any

# The names under which configs keep the most tokens of a row.
_LIMITS = (
    *("max_position_embeddings", "max_decoder_position_embeddings", "max_seq_len"),
    *("max_sequence_length", "context_length"),
)
# The names under which they keep the size of a sliding window, or of a chunk of attention.
_THRESHOLDS = (
    *("sliding_window", "attention_chunk_size", "window_size", "attention_window_size"),
    *("local_attention", "local_radius", "keep_window_size"),
)


def context_window(config: Any) -> int | None:
    """Returns the most tokens that the model takes, if its config says.

    YaRN stretches the trained length by its factor, whatever `max_position_embeddings` says.
    """
    limit = next(iter(_positive(config, _LIMITS)), None)
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in (parameters, *parameters.values()):
        if limit and isinstance(rope, dict) and rope.get("rope_type") == "yarn":
            trained_length = rope.get("original_max_position_embeddings") or limit
            limit = max(limit, int(trained_length * (rope.get("factor") or 0)))
    return limit


def length_thresholds(config: Any) -> list[int]:
    """Returns the lengths past which some token no longer attends to all the others."""
    return sorted(set(_positive(config, _THRESHOLDS)))


def _positive(config: Any, names: tuple[str, ...]) -> list[int]:
    # A setting that differs from layer to layer raises if it is read as an attribute.
    settings = vars(config)
    values = (settings.get(config.attribute_map.get(name, name)) for name in names)
    return [value for value in values if isinstance(value, int) and value > 1]
