"""Frames a text for the model as KerasHub, Transformers or a bare `tokenizer.json` does.

To frame a text is to put special tokens round its ids, and to truncate and pad them. Each
preprocessor gives the template that the graph applies, and its own features to compare with.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import tensorflow as tf
from tokenizers import Tokenizer

from tfexport.models.kerashub import preprocessors
from tfexport.models.kerashub.copies import unpadded_copy
from tfexport.sources.references.keras_tokenizers import graph_reference, python_reference
from tfexport.sources.references.models import Features
from tfexport.sources.references.pipelines import Encode
from tfexport.sources.tokenizer import LoadedTokenizer
from tfexport.tokenizer.input_template import FIRST, SECOND, InputTemplate, Slot
from tfexport.tokenizer.pipeline import Pipeline

# One text, or a pair.
Case = tuple[str, ...]
# The length to ask a template for where its length does not matter.
TRIAL_LENGTH = 2
# Outside this range, Transformers' `model_max_length` is no real limit. It writes a huge number
# where there is none.
_MIN_MODEL_LENGTH, _MAX_MODEL_LENGTH = 2, 2**17
# For each of Transformers' names for a feature, KerasHub's name, which the export uses.
_FEATURE_NAMES = {
    "input_ids": "token_ids",
    "attention_mask": "padding_mask",
    "token_type_ids": "segment_ids",
}


class Preprocessor(Protocol):
    """A preprocessor says how a library frames a text for the model."""

    @property
    def default_length(self) -> int | None:
        """Returns the sequence length that the source has saved, if any."""

    def template(self, length: int) -> InputTemplate:
        """Returns the template that frames a text to `length` tokens."""

    def features(self, cases: Sequence[Case], template: InputTemplate) -> dict[Case, Features]:
        """Returns the library's own features, each `[length]`, for the cases that it can judge.

        The cases must all be single texts, or all pairs.
        """


def prepared(template: InputTemplate, texts: Sequence[str]) -> list[str]:
    """Returns the texts as the template changes them before they are tokenized."""
    return [text.decode() for text in template.prepare(tf.constant(texts, tf.string)).numpy()]


@dataclass(frozen=True)
class KerasPreprocessor:
    """This frames as the KerasHub preprocessor `layer` does."""

    layer: Any
    tokenizer: LoadedTokenizer

    @property
    def default_length(self) -> int | None:
        return preprocessors.default_length(self.layer)

    def template(self, length: int) -> InputTemplate:
        return preprocessors.read_template(self.layer, length)

    def features(self, cases: Sequence[Case], template: InputTemplate) -> dict[Case, Features]:
        """Returns the layer's features, each `[length]`, where it has the export's ids."""
        features = self._features(cases, template, in_graph=False)
        # Tracing the layer takes a second, so that is kept for the texts on which it matters.
        others = [case for case in cases if case not in features]
        if others and self.tokenizer.pipeline.is_keras_graph:
            features |= self._features(others, template, in_graph=True)
        return {case: features[case] for case in cases if case in features}

    @cached_property
    def _graph_ids(self) -> Encode:
        return graph_reference(unpadded_copy(self.layer.tokenizer))

    def _features(
        self, cases: Sequence[Case], template: InputTemplate, in_graph: bool
    ) -> dict[Case, Features]:
        """Calls the layer from Python or `in_graph`, and returns features of `[length]`.

        The layer tokenizes in its own way, so it is a reference only where the ids agree.
        """
        texts = list(dict.fromkeys(text for case in cases for text in case))
        encode = (
            self._graph_ids if in_graph else python_reference(unpadded_copy(self.layer.tokenizer))
        )
        inputs = prepared(template, texts)
        compared = zip(texts, encode(inputs), self.tokenizer.reference(inputs), strict=True)
        agreed = {text for text, theirs, ours in compared if theirs == ours}
        cases = [case for case in cases if agreed.issuperset(case)]
        if not cases:
            return {}
        columns = _columns(cases)
        batch = columns if len(columns) > 1 else columns[0]
        batched = preprocessors.features(self.layer, batch, template.length, in_graph)
        return {case: {k: rows[i] for k, rows in batched.items()} for i, case in enumerate(cases)}


@dataclass(frozen=True)
class TransformersPreprocessor:
    """This frames as a call of Transformers' tokenizer does."""

    tokenizer: LoadedTokenizer
    model_type: str

    @property
    def default_length(self) -> int | None:
        return usual_length(self.tokenizer.transformers)

    def template(self, length: int) -> InputTemplate:
        hf_tokenizer = self.tokenizer.transformers
        has_segments = "token_type_ids" in hf_tokenizer.model_input_names
        template = replace(
            pipeline_template(self.tokenizer.full_pipeline, has_segments),
            length=length,
            truncation_side=hf_tokenizer.truncation_side,
            padding_side=hf_tokenizer.padding_side,
            pad_id=hf_tokenizer.pad_token_id or 0,
            pad_segment=hf_tokenizer.pad_token_type_id if has_segments else None,
        )
        # Callers of ALBERT and BART also read the features that KerasHub's preprocessors give.
        if self.model_type == "albert" and not has_segments:
            return replace(template, pad_segment=0)
        empty = [hf_tokenizer.eos_token_id, hf_tokenizer.bos_token_id, hf_tokenizer.eos_token_id]
        # Some BARTs have BERT's tokenizer, which has neither token, and no KerasHub counterpart.
        if self.model_type != "bart" or None in empty:
            return template
        # The decoder is given an empty text.
        constants = {
            "decoder_token_ids": np.array((empty + [template.pad_id] * length)[:length], np.int32),
            "decoder_padding_mask": np.arange(length) < len(empty),
        }
        return replace(template, feature_prefixes=("", "encoder_"), constants=constants)

    def features(self, cases: Sequence[Case], template: InputTemplate) -> dict[Case, Features]:
        """Returns Transformers' features for every case, each `[length]`."""
        hf_tokenizer = self.tokenizer.transformers
        encoded = hf_tokenizer(
            *_columns(cases),
            truncation=True,
            max_length=template.length,
            padding="max_length" if hf_tokenizer.pad_token else False,
            return_attention_mask=True,
            split_special_tokens=not self.tokenizer.parse_special,
        )
        batched = {name: encoded[key] for key, name in _FEATURE_NAMES.items() if key in encoded}
        return {
            case: {name: padded(rows[i], template) for name, rows in batched.items()}
            for i, case in enumerate(cases)
        }


@dataclass(frozen=True)
class PipelinePreprocessor:
    """This frames as a `tokenizer.json` says. With no such file, it only truncates and pads."""

    tokenizer: LoadedTokenizer
    # The file's sections of these names.
    padding: dict[str, Any]
    truncation: dict[str, Any]

    @property
    def default_length(self) -> int | None:
        return self.truncation.get("max_length") or self.padding.get("length")

    def template(self, length: int) -> InputTemplate:
        return replace(
            pipeline_template(self.tokenizer.full_pipeline),
            length=length,
            truncation_side=self.truncation.get("direction", "right"),
            padding_side=self.padding.get("direction", "right"),
            pad_id=self.padding.get("pad_id", 0),
        )

    def features(self, cases: Sequence[Case], template: InputTemplate) -> dict[Case, Features]:
        """Returns `token_ids` and `padding_mask` for every case, each `[length]`."""
        if self.tokenizer.pipeline.is_standard:
            library: Any = self.tokenizer.pipeline.tokenizer()
            library.enable_truncation(template.length, direction=template.truncation_side)
            rows = [library.encode(*case).ids for case in cases]
        else:
            rows = [
                ids[: template.length] for ids in self.tokenizer.reference([c[0] for c in cases])
            ]
        return {
            case: {
                "token_ids": padded(ids, template, template.pad_id),
                "padding_mask": padded([1] * len(ids), template),
            }
            for case, ids in zip(cases, rows, strict=True)
        }


def usual_length(hf_tokenizer: Any) -> int | None:
    """Returns the length at which Transformers' tokenizer truncates, if it has a real one."""
    length = hf_tokenizer.model_max_length
    return int(length) if _MIN_MODEL_LENGTH <= length <= _MAX_MODEL_LENGTH else None


def _columns(cases: Sequence[Case]) -> tuple[list[str], ...]:
    """Returns the first texts of the cases, and for pairs the second texts too."""
    return tuple(map(list, zip(*cases, strict=True)))


def padded(values: list[int], template: InputTemplate, fill: int = 0) -> np.ndarray:
    """Returns `values` as `[length]`, with `fill` on the template's padding side."""
    padding = [fill] * (template.length - len(values))
    return np.array(padding + values if template.padding_side == "left" else values + padding)


def pipeline_template(pipeline: Pipeline, has_segments: bool = True) -> InputTemplate:
    """Returns the template of the pipeline's post-processor, by running it on one-token texts."""
    if not (pipeline.is_standard or pipeline.is_marian):
        return InputTemplate()
    model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    bare = Pipeline.from_parts(model, post_processor=pipeline.config["post_processor"])
    probe = Tokenizer.from_str(bare.text)

    def slots(pair: str | None) -> tuple[Slot, ...]:
        encoding = probe.encode("a", pair)
        text_slots = iter((FIRST, SECOND))
        tokens = zip(encoding.ids, encoding.type_ids, encoding.special_tokens_mask, strict=True)
        return tuple(
            Slot(id_ if is_special else next(text_slots), segment if has_segments else 0)
            for id_, segment, is_special in tokens
        )

    return InputTemplate(slots(None), slots("a"))
