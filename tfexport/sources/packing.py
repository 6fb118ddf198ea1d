"""Learns how tokens are framed: by calling a KerasHub preprocessor, or from a pipeline."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from tokenizers import Tokenizer

from tfexport.errors import UnsupportedError
from tfexport.tokenizer.pipeline import Pipeline

DEFAULT_LENGTH = 1024
_PROBE_WIDTH = 24
# The forms in which preprocessors take a text, with nothing in their other inputs.
_INPUTS: tuple[Callable[[list[str]], Any], ...] = (
    lambda texts: texts,
    lambda texts: {"encoder_text": texts, "decoder_text": [""] * len(texts)},
    lambda texts: {"prompts": texts, "responses": [""] * len(texts)},
    lambda texts: {"prompts": texts, "images": None},
)


@dataclass(frozen=True)
class Packing:
    """`prefix + ids + suffix`, cut or padded on the right to `length`."""

    length: int
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    pad_id: int = 0
    # Whether a text that is cut still ends in the suffix.
    keeps_suffix: bool = True
    # Whether the padding token is masked even where the text spells it.
    masks_pad_id: bool = False
    # What goes before `token_ids` and `padding_mask` in the features' names.
    side: str = ""
    # Features that are the same for every text, such as `segment_ids`.
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    # What the preprocessor does to text before it tokenizes.
    prepare: Callable[[tf.Tensor], tf.Tensor] = tf.identity


def default_length(preprocessor: Any) -> int:
    return getattr(preprocessor, _width_name(preprocessor), None) or DEFAULT_LENGTH


def _width_name(preprocessor: Any) -> str:
    name = "encoder_sequence_length"
    return name if hasattr(preprocessor, name) else "sequence_length"


@contextmanager
def _at_width(preprocessor: Any, length: int) -> Iterator[None]:
    # Not every preprocessor takes the width as an argument.
    name = _width_name(preprocessor)
    saved = getattr(preprocessor, name)
    try:
        setattr(preprocessor, name, length)
        yield
    finally:
        setattr(preprocessor, name, saved)


def features(preprocessor: Any, texts: Any, length: int) -> dict[str, np.ndarray]:
    """The preprocessor's `x` at a given width, without what it gives for images or audio."""
    for as_input in _INPUTS:
        # A wrong form fails inside KerasHub with any type of exception.
        with suppress(Exception), _at_width(preprocessor, length):
            # By name, or a pair of texts would be taken for a text and its label.
            result = preprocessor(x=as_input(texts))
            result = result[0] if isinstance(result, tuple) else result
            arrays = {name: np.asarray(value) for name, value in result.items()}
            return {name: rows for name, rows in arrays.items() if rows.ndim == 2 and rows.size}
    raise _unsupported(preprocessor, "does not take text alone")


def _unsupported(preprocessor: Any, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{type(preprocessor).__name__} {reason}. Export its tokenizer, or wrap it with "
        "tfexport.exportable()."
    )


def read_packing(preprocessor: Any, length: int) -> Packing:
    if any(getattr(preprocessor.tokenizer, flag, False) for flag in ("add_bos", "add_eos")):
        raise _unsupported(preprocessor, "has a tokenizer that adds start or end tokens itself")
    probe = features(preprocessor, ["", "a", "a " * _PROBE_WIDTH], _PROBE_WIDTH)
    side = "encoder_" if "encoder_token_ids" in probe else ""
    ids, mask = (probe.pop(side + name, None) for name in ("token_ids", "padding_mask"))
    has_mask = mask is not None
    if ids is not None and not has_mask:
        mask = ids != ids[0, -1]
    varies = any((rows != rows[0]).any() for rows in probe.values())
    if ids is None or mask is None or not mask[1, 0] or varies:
        raise _unsupported(preprocessor, "does not give right-padded token_ids and padding_mask")
    pad_id = int(ids[0, -1])
    frame, short, cut = (
        tuple(row[inside.astype(bool)].tolist()) for row, inside in zip(ids, mask, strict=True)
    )
    before = next((i for i, id_ in enumerate(frame) if id_ != short[i]), len(frame))
    prefix, suffix = frame[:before], frame[before:]

    spelled = features(preprocessor, [preprocessor.tokenizer.id_to_token(pad_id)], _PROBE_WIDTH)
    # A preprocessor that cannot fit its frame fails here, and the caller says why.
    fits = length >= len(frame)
    empty = features(preprocessor, [""], length) if probe and fits else {}
    return Packing(
        length,
        prefix,
        suffix,
        pad_id,
        keeps_suffix=cut[len(cut) - len(suffix) :] == suffix,
        masks_pad_id=has_mask and bool(prefix) and not spelled[side + "padding_mask"][0, before],
        side=side,
        constants={name: rows[0] for name, rows in empty.items() if name in probe},
        prepare=_preparation(preprocessor),
    )


def _preparation(preprocessor: Any) -> Callable[[tf.Tensor], tf.Tensor]:
    if getattr(preprocessor, "canonicalize_text", False):
        return preprocessor.canonicalize_inputs
    return tf.strings.lower if getattr(preprocessor, "to_lower", False) else tf.identity


def frame_of(pipeline: Pipeline) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids that the pipeline's `post_processor` puts before and after a text."""
    if not pipeline.is_standard or not pipeline.config["post_processor"]:
        return (), ()
    framed = framing_probe(pipeline).encode("a")
    at = framed.special_tokens_mask.index(0)
    return tuple(framed.ids[:at]), tuple(framed.ids[at + 1 :])


def framing_probe(pipeline: Pipeline) -> Tokenizer:
    """A tokenizer that makes one token of any text, and frames it as the pipeline does."""
    model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    bare = Pipeline.from_parts(model, post_processor=pipeline.config["post_processor"])
    return Tokenizer.from_str(bare.text)
