"""Finds KerasHub's preprocessor for a tokenizer, and learns its template by calling it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import keras_hub
import numpy as np
import tensorflow as tf

from tfexport.errors import UnsupportedError
from tfexport.models.kerashub.copies import plain_twin
from tfexport.models.kerashub.tasks import subclasses
from tfexport.tokenizer.input_template import FIRST, SECOND, InputTemplate, slots, unchanged

models = keras_hub.models

_PROBE_WIDTH = 24
# The forms in which preprocessors take a text, with nothing in their other inputs.
_INPUTS: tuple[Callable[[list[str]], Any], ...] = (
    lambda texts: texts,
    lambda texts: {"encoder_text": texts, "decoder_text": [""] * len(texts)},
    lambda texts: {"prompts": texts, "responses": [""] * len(texts)},
    lambda texts: {"prompts": texts, "images": None},
)


def preprocessor_class(tokenizer: Any) -> Any | None:
    kinds = ("CausalLM", "TextClassifier", "Seq2SeqLM")
    known = [cls for kind in kinds for cls in subclasses(getattr(models, f"{kind}Preprocessor"))]
    known = [cls for cls in known if "audio_converter" not in _required_arguments(cls)]
    # Some preprocessors name a base class as theirs, which says nothing about its other users.
    owners = [cls for cls in type(tokenizer).__mro__ if getattr(cls, "backbone_cls", None)]
    found = [cls for owner in owners for cls in known if cls.tokenizer_cls is owner]
    if tokenizer.backbone_cls:
        same_model = (cls for cls in known if cls.backbone_cls is tokenizer.backbone_cls)
        found += [cls for cls in same_model if cls.tokenizer_cls.backbone_cls]
    if hasattr(tokenizer, "cls_token_id"):
        found.append(models.TextClassifierPreprocessor)
    return found[0] if found else None


def _required_arguments(cls: Any) -> list[str]:
    parameters = inspect.signature(cls.__init__).parameters.values()
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]


def default_length(preprocessor: Any) -> int | None:
    return getattr(preprocessor, _width_name(preprocessor), None)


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


def features(
    preprocessor: Any, texts: Any, length: int, in_graph: bool = False
) -> dict[str, np.ndarray]:
    """Returns the preprocessor's `x`, each `[texts, length]`, less that for images or audio.

    With `in_graph`, the layer is traced, as it is under `tf.data`.
    """
    arrays = _all_features(preprocessor, texts, length, in_graph)
    return {name: rows for name, rows in arrays.items() if rows.ndim == 2 and rows.size}


def media_dummies(preprocessor: Any) -> dict[str, np.ndarray]:
    """One row of what it gives in the place of images and sound."""
    arrays = _all_features(preprocessor, ["a"], _PROBE_WIDTH).items()
    return {
        name: rows[0]
        for name, rows in arrays
        if rows.shape[:1] == (1,) and rows.shape[1:] != (_PROBE_WIDTH,) and "decoder" not in name
    }


def _all_features(
    preprocessor: Any, texts: Any, length: int, in_graph: bool = False
) -> dict[str, np.ndarray]:
    for as_input in _INPUTS:
        # A wrong form fails inside KerasHub with any type of exception.
        with suppress(Exception), _at_width(preprocessor, length):
            # By name, or a pair of texts would be taken for a text and its label.
            if in_graph:
                result = tf.function(preprocessor, autograph=False)(x=_tensors(as_input(texts)))
            else:
                result = preprocessor(x=as_input(texts))
            result = result[0] if isinstance(result, tuple) else result
            return {name: np.asarray(value) for name, value in result.items()}
    raise _unsupported(preprocessor, "does not take text alone")


def _tensors(given: Any) -> Any:
    """Makes a tensor of each list of texts, as `tf.data` does."""
    if isinstance(given, dict):
        return {name: _tensors(value) for name, value in given.items()}
    if isinstance(given, tuple):
        return tuple(map(_tensors, given))
    return None if given is None else tf.constant(given)


def _unsupported(preprocessor: Any, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{type(preprocessor).__name__} {reason}. Export its tokenizer, or wrap it with "
        "tfexport.exportable()."
    )


def read_template(preprocessor: Any, length: int) -> InputTemplate:
    if any(getattr(preprocessor.tokenizer, flag, False) for flag in ("add_bos", "add_eos")):
        raise _unsupported(preprocessor, "has a tokenizer that adds start or end tokens itself")
    probe = features(preprocessor, ["", "a", "a " * _PROBE_WIDTH], _PROBE_WIDTH)
    side = "encoder_" if "encoder_token_ids" in probe else ""
    ids, mask = (probe.pop(side + name, None) for name in ("token_ids", "padding_mask"))
    if ids is not None and mask is None:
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

    # Some mask the padding token even in the middle of a text.
    spelled = f"{preprocessor.tokenizer.id_to_token(pad_id)} a"
    seen = features(preprocessor, [spelled], _PROBE_WIDTH).get(side + "padding_mask")
    # A preprocessor that cannot fit its frame fails here, and the caller says why.
    fits = length >= len(frame)
    empty = features(preprocessor, [""], length) if probe and fits else {}
    template = InputTemplate(
        slots([*prefix, FIRST, *suffix]),
        length=length,
        pad_id=pad_id,
        keeps_suffix=cut[len(cut) - len(suffix) :] == suffix,
        masks_pad_id=seen is not None and not all(np.trim_zeros(seen[0], "b")),
        feature_prefixes=(side,),
        constants={name: rows[0] for name, rows in empty.items() if name in probe},
        prepare=_preparation(preprocessor),
    )
    packer: Any = getattr(preprocessor, "packer", None)
    if not isinstance(packer, keras_hub.layers.MultiSegmentPacker):
        return template
    pair = slots([*prefix, FIRST, *packer.sep_value]) + slots([SECOND, *suffix], 1)
    return replace(template, pair=pair, truncation=packer.truncate)


def _preparation(preprocessor: Any) -> Callable[[tf.Tensor], tf.Tensor]:
    if getattr(preprocessor, "canonicalize_text", False):
        return preprocessor.canonicalize_inputs
    return tf.strings.lower if getattr(preprocessor, "to_lower", False) else unchanged


def generation_prompts(preprocessor: Any) -> tuple[InputTemplate, list[int]]:
    """How `generate` frames a prompt, and the ids that a separate decoder starts from."""
    with _at_width(preprocessor, _PROBE_WIDTH):
        found = preprocessor.generate_preprocess(["a"], sequence_length=_PROBE_WIDTH)

    def ids(side: str) -> list[int]:
        mask = np.asarray(found[f"{side}padding_mask"], bool)
        return np.asarray(found[f"{side}token_ids"])[mask].tolist()

    own = np.asarray(plain_twin(preprocessor.tokenizer)("a")).tolist()
    framed = ids("encoder_" if (is_seq2seq := "encoder_token_ids" in found) else "")
    start = next(i for i in range(len(framed)) if framed[i : i + len(own)] == own)
    template = InputTemplate(slots([*framed[:start], FIRST, *framed[start + len(own) :]]))
    return template, ids("decoder_") if is_seq2seq else []
