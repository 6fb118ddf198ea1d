"""Learns how a KerasHub preprocessor frames tokens, by calling it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tfexport.errors import UnsupportedError

_PROBE_WIDTH = 24


@dataclass(frozen=True)
class Packing:
    """`prefix + ids + suffix`, cut or padded on the right to `length`."""

    length: int
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    pad_id: int = 0
    # Whether a text that is cut still ends in the suffix.
    keeps_suffix: bool = True


def features(preprocessor: Any, texts: list[str], length: int) -> dict[str, np.ndarray]:
    """The preprocessor's `x` at a given width."""
    # Not every preprocessor takes the width as an argument.
    saved, preprocessor.sequence_length = preprocessor.sequence_length, length
    try:
        result = preprocessor(texts)
    finally:
        preprocessor.sequence_length = saved
    result = result[0] if isinstance(result, tuple) else result
    return {name: np.asarray(value) for name, value in result.items()}


def read_packing(preprocessor: Any, length: int) -> Packing:
    probe = features(preprocessor, ["", "a", "a " * _PROBE_WIDTH], _PROBE_WIDTH)
    if set(probe) != {"token_ids", "padding_mask"} or not probe["padding_mask"][1, 0]:
        raise UnsupportedError(
            f"{type(preprocessor).__name__} does not give right-padded token_ids and padding_mask "
            "alone. Export its tokenizer, or wrap it with tfexport.exportable()."
        )
    frame, short, cut = (
        tuple(ids[mask.astype(bool)].tolist())
        for ids, mask in zip(probe["token_ids"], probe["padding_mask"], strict=True)
    )
    before = next((i for i, id_ in enumerate(frame) if id_ != short[i]), len(frame))
    prefix, suffix = frame[:before], frame[before:]
    keeps_suffix = cut[len(cut) - len(suffix) :] == suffix
    return Packing(length, prefix, suffix, int(probe["token_ids"][0, -1]), keeps_suffix)
