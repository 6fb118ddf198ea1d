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
from tfexport.models.kerashub.copies import unpadded_copy
from tfexport.models.kerashub.tasks import subclasses
from tfexport.tokenizer.input_template import FIRST, SECOND, InputTemplate, slots, unchanged

# A preprocessor is called at this sequence length to learn what it does.
_PROBE_LENGTH = 24
# These are the forms in which preprocessors take texts, with nothing in their other inputs.
_INPUT_FORMS: tuple[Callable[[list[str]], Any], ...] = (
    lambda texts: texts,
    lambda texts: {"encoder_text": texts, "decoder_text": [""] * len(texts)},
    lambda texts: {"prompts": texts, "responses": [""] * len(texts)},
    lambda texts: {"prompts": texts, "images": None},
)


def preprocessor_class(tokenizer: Any) -> Any | None:
    """Returns the class of KerasHub's text preprocessor for a tokenizer, or None if it has none."""
    candidates = _text_preprocessor_classes()
    # Some preprocessors name a base class as theirs, which says nothing about its other users. So
    # only the tokenizer classes that belong to a backbone count.
    for tokenizer_class in type(tokenizer).__mro__:
        if getattr(tokenizer_class, "backbone_cls", None):
            for cls in candidates:
                if cls.tokenizer_cls is tokenizer_class:
                    return cls
    if tokenizer.backbone_cls:
        for cls in candidates:
            if cls.backbone_cls is tokenizer.backbone_cls and cls.tokenizer_cls.backbone_cls:
                return cls
    if hasattr(tokenizer, "cls_token_id"):
        return keras_hub.models.TextClassifierPreprocessor
    return None


def _text_preprocessor_classes() -> list[Any]:
    """Returns the preprocessor classes of text tasks that need no audio, the preferred first."""
    bases = (
        keras_hub.models.CausalLMPreprocessor,
        keras_hub.models.TextClassifierPreprocessor,
        keras_hub.models.Seq2SeqLMPreprocessor,
    )
    classes = [cls for base in bases for cls in subclasses(base)]
    return [cls for cls in classes if "audio_converter" not in _required_arguments(cls)]


def _required_arguments(cls: Any) -> list[str]:
    parameters = inspect.signature(cls.__init__).parameters.values()
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]


def default_length(preprocessor: Any) -> int | None:
    """Returns the length to which a preprocessor pads a text, or the text for its encoder."""
    return getattr(preprocessor, _length_attribute(preprocessor), None)


def _length_attribute(preprocessor: Any) -> str:
    name = "encoder_sequence_length"
    return name if hasattr(preprocessor, name) else "sequence_length"


@contextmanager
def _at_length(preprocessor: Any, length: int) -> Iterator[None]:
    """Sets the sequence length for a while, since not every preprocessor takes it in a call."""
    name = _length_attribute(preprocessor)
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

    `texts` is a list of texts, or a tuple of two lists for pairs. With `in_graph`, the layer is
    traced, as it is under `tf.data`.
    """
    arrays = _all_features(preprocessor, texts, length, in_graph)
    return {name: rows for name, rows in arrays.items() if rows.ndim == 2 and rows.size}


def media_placeholders(preprocessor: Any) -> dict[str, np.ndarray]:
    """Returns what a preprocessor gives in the place of images and audio, for a text with none.

    Each array is one row, without the batch axis.
    """
    placeholders = {}
    for name, rows in _all_features(preprocessor, ["a"], _PROBE_LENGTH).items():
        is_batched = rows.shape[:1] == (1,)
        is_text = rows.shape[1:] == (_PROBE_LENGTH,) or "decoder" in name
        if is_batched and not is_text:
            placeholders[name] = rows[0]
    return placeholders


def _all_features(
    preprocessor: Any, texts: Any, length: int, in_graph: bool = False
) -> dict[str, np.ndarray]:
    """Returns all of the preprocessor's `x`, from the first form of input that it takes."""
    for as_input in _INPUT_FORMS:
        # A wrong form fails inside KerasHub with any type of exception.
        with suppress(Exception), _at_length(preprocessor, length):
            # `x` goes by name, or a pair of texts would be taken for a text and its label.
            if in_graph:
                result = tf.function(preprocessor, autograph=False)(x=_as_tensors(as_input(texts)))
            else:
                result = preprocessor(x=as_input(texts))
            outputs = result[0] if isinstance(result, tuple) else result
            return {name: np.asarray(value) for name, value in outputs.items()}
    raise _unsupported(preprocessor, "does not take text alone")


def _as_tensors(inputs: Any) -> Any:
    """Makes a string tensor `[texts]` of each list of texts in `inputs`, as `tf.data` does."""
    if isinstance(inputs, dict):
        return {name: _as_tensors(value) for name, value in inputs.items()}
    if isinstance(inputs, tuple):
        return tuple(map(_as_tensors, inputs))
    return None if inputs is None else tf.constant(inputs)


def _unsupported(preprocessor: Any, predicate: str) -> UnsupportedError:
    return UnsupportedError(
        f"{type(preprocessor).__name__} {predicate}.",
        "Export its tokenizer, or wrap it with tfexport.exportable().",
    )


def read_template(preprocessor: Any, length: int) -> InputTemplate:
    """Returns how a preprocessor adds special tokens, truncates, and pads to `length`.

    It learns that from what the preprocessor makes of an empty, a short and an overlong text.
    """
    if any(getattr(preprocessor.tokenizer, flag, False) for flag in ("add_bos", "add_eos")):
        raise _unsupported(preprocessor, "has a tokenizer that adds start or end tokens itself")
    outputs = features(preprocessor, ["", "a", "a " * _PROBE_LENGTH], _PROBE_LENGTH)
    feature_prefix = "encoder_" if "encoder_token_ids" in outputs else ""
    ids = outputs.pop(f"{feature_prefix}token_ids", None)
    mask = outputs.pop(f"{feature_prefix}padding_mask", None)
    if ids is not None and mask is None:
        # The empty text's row ends in padding.
        mask = ids != ids[0, -1]
    # A template can give the outputs that remain only if they are the same for every text.
    others_vary = any((rows != rows[0]).any() for rows in outputs.values())
    if ids is None or mask is None or not mask[1, 0] or others_vary:
        raise _unsupported(preprocessor, "does not give right-padded token_ids and padding_mask")
    pad_id = int(ids[0, -1])
    empty_ids, short_ids, truncated_ids = (
        tuple(row[row_mask.astype(bool)].tolist()) for row, row_mask in zip(ids, mask, strict=True)
    )
    prefix, suffix = _prefix_and_suffix(empty_ids, short_ids)
    masks_pad_id = _masks_pad_id(preprocessor, pad_id, f"{feature_prefix}padding_mask")

    constants = {}
    # A preprocessor would fail here if its special tokens did not fit. The caller reports that.
    if outputs and length >= len(empty_ids):
        at_full_length = features(preprocessor, [""], length)
        constants = {name: rows[0] for name, rows in at_full_length.items() if name in outputs}
    template = InputTemplate(
        slots([*prefix, FIRST, *suffix]),
        length=length,
        pad_id=pad_id,
        keeps_suffix=truncated_ids[len(truncated_ids) - len(suffix) :] == suffix,
        masks_pad_id=masks_pad_id,
        feature_prefixes=(feature_prefix,),
        constants=constants,
        prepare=_text_preparation(preprocessor),
    )
    packer: Any = getattr(preprocessor, "packer", None)
    if not isinstance(packer, keras_hub.layers.MultiSegmentPacker):
        return template
    pair = slots([*prefix, FIRST, *packer.sep_value]) + slots([SECOND, *suffix], segment=1)
    return replace(template, pair=pair, truncation=packer.truncate)


def _prefix_and_suffix(
    empty_ids: tuple[int, ...], short_ids: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Splits an empty text's ids, which are all special, where a short text's first differ."""
    for index, id_ in enumerate(empty_ids):
        if id_ != short_ids[index]:
            return empty_ids[:index], empty_ids[index:]
    return empty_ids, ()


def _masks_pad_id(preprocessor: Any, pad_id: int, mask_name: str) -> bool:
    """Tells whether the preprocessor masks the padding token even in the middle of a text."""
    text = f"{preprocessor.tokenizer.id_to_token(pad_id)} a"
    mask = features(preprocessor, [text], _PROBE_LENGTH).get(mask_name)
    return mask is not None and not all(np.trim_zeros(mask[0], "b"))


def _text_preparation(preprocessor: Any) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns what the preprocessor does to a string tensor `[texts]` before it tokenizes it."""
    if getattr(preprocessor, "canonicalize_text", False):
        return preprocessor.canonicalize_inputs
    return tf.strings.lower if getattr(preprocessor, "to_lower", False) else unchanged


def generation_prompts(preprocessor: Any) -> tuple[InputTemplate, list[int]]:
    """Returns the template of a prompt in `generate`, and the ids that a decoder starts from.

    Only an encoder-decoder has such ids.
    """
    with _at_length(preprocessor, _PROBE_LENGTH):
        outputs = preprocessor.generate_preprocess(["a"], sequence_length=_PROBE_LENGTH)

    def unpadded_ids(feature_prefix: str) -> list[int]:
        mask = np.asarray(outputs[f"{feature_prefix}padding_mask"], bool)
        return np.asarray(outputs[f"{feature_prefix}token_ids"])[mask].tolist()

    is_seq2seq = "encoder_token_ids" in outputs
    text_ids = np.asarray(unpadded_copy(preprocessor.tokenizer)("a")).tolist()
    prompt_ids = unpadded_ids("encoder_" if is_seq2seq else "")
    size = len(text_ids)
    start = next(i for i in range(len(prompt_ids)) if prompt_ids[i : i + size] == text_ids)
    template = InputTemplate(slots([*prompt_ids[:start], FIRST, *prompt_ids[start + size :]]))
    return template, unpadded_ids("decoder_") if is_seq2seq else []
