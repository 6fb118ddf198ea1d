"""Who frames a text for the model: KerasHub, Transformers, or the `tokenizer.json` itself.

Each gives the template that the graph applies, and its own features to compare the graph with.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import tensorflow as tf
from tokenizers import Tokenizer

from tfexport.models.kerashub import preprocessors
from tfexport.models.kerashub.copies import plain_twin
from tfexport.sources.references.keras_tokenizers import graph_reference, python_reference
from tfexport.sources.references.models import Features
from tfexport.sources.references.pipelines import Encode
from tfexport.sources.tokenizer import LoadedTokenizer
from tfexport.tokenizer.input_template import FIRST, SECOND, InputTemplate, Slot
from tfexport.tokenizer.pipeline import Pipeline

# One text, or a pair.
Case = tuple[str, ...]


class Preprocessor(Protocol):
    @property
    def default_length(self) -> int | None: ...

    def template(self, length: int) -> InputTemplate: ...

    def features(self, cases: Sequence[Case], template: InputTemplate) -> dict[Case, Features]:
        """Padded, for those of the cases for which it is a reference. All have one size."""


def prepared(template: InputTemplate, texts: Sequence[str]) -> list[str]:
    return [text.decode() for text in template.prepare(tf.constant(texts, tf.string)).numpy()]


@dataclass(frozen=True)
class KerasPreprocessor:
    layer: Any
    tokenizer: LoadedTokenizer

    @property
    def default_length(self) -> int | None:
        return preprocessors.default_length(self.layer)

    def template(self, length: int) -> InputTemplate:
        return preprocessors.read_template(self.layer, length)

    def features(self, cases: Sequence[Case], template: InputTemplate) -> dict[Case, Features]:
        found = self._features(cases, template, in_graph=False)
        # Tracing the layer takes a second, so that is kept for the texts on which it matters.
        others = [case for case in cases if case not in found]
        if others and self.tokenizer.pipeline.is_keras_graph:
            found |= self._features(others, template, in_graph=True)
        return {case: found[case] for case in cases if case in found}

    @cached_property
    def _graph_ids(self) -> Encode:
        return graph_reference(plain_twin(self.layer.tokenizer))

    def _features(
        self, cases: Sequence[Case], template: InputTemplate, in_graph: bool
    ) -> dict[Case, Features]:
        """The layer tokenizes in its own way, so it is a reference only where the ids agree."""
        texts = list(dict.fromkeys(text for case in cases for text in case))
        own = self._graph_ids if in_graph else python_reference(plain_twin(self.layer.tokenizer))
        given = prepared(template, texts)
        pairs = zip(texts, own(given), self.tokenizer.reference(given), strict=True)
        agreed = {text for text, theirs, ours in pairs if theirs == ours}
        if not (cases := [case for case in cases if agreed.issuperset(case)]):
            return {}
        columns = tuple(map(list, zip(*cases, strict=True)))
        batch = columns if len(columns) > 1 else columns[0]
        found = preprocessors.features(self.layer, batch, template.length, in_graph)
        return {case: {k: rows[i] for k, rows in found.items()} for i, case in enumerate(cases)}


@dataclass(frozen=True)
class TransformersPreprocessor:
    tokenizer: LoadedTokenizer
    model_type: str

    @property
    def default_length(self) -> int | None:
        """Transformers writes a huge number where there is no limit."""
        length = self.tokenizer.transformers.model_max_length
        return int(length) if 2 <= length <= 2**17 else None

    def template(self, length: int) -> InputTemplate:
        own = self.tokenizer.transformers
        has_segments = "token_type_ids" in own.model_input_names
        template = replace(
            pipeline_template(self.tokenizer.whole, has_segments),
            length=length,
            truncation_side=own.truncation_side,
            padding_side=own.padding_side,
            pad_id=own.pad_token_id or 0,
            pad_segment=own.pad_token_type_id if has_segments else None,
        )
        # Callers of these two also read the names that KerasHub's preprocessors give.
        if self.model_type == "albert" and not has_segments:
            return replace(template, pad_segment=0)
        start = [own.eos_token_id, own.bos_token_id, own.eos_token_id]
        # Some BARTs have BERT's tokenizer, which has neither token, and no KerasHub counterpart.
        if self.model_type != "bart" or None in start:
            return template
        empty = np.array((start + [template.pad_id] * length)[:length], np.int32)
        constants = {"decoder_token_ids": empty, "decoder_padding_mask": np.arange(length) < 3}
        return replace(template, feature_prefixes=("", "encoder_"), constants=constants)

    def features(self, cases: Sequence[Case], template: InputTemplate) -> dict[Case, Features]:
        own = self.tokenizer.transformers
        found = own(
            *map(list, zip(*cases, strict=True)),
            truncation=True,
            max_length=template.length,
            padding="max_length" if own.pad_token else False,
            return_attention_mask=True,
            split_special_tokens=not self.tokenizer.parse_special,
        )
        names = {"input_ids": "token_ids", "attention_mask": "padding_mask"}
        names["token_type_ids"] = "segment_ids"
        return {
            case: {names[k]: padded(found[k][i], template) for k in names.keys() & found.keys()}
            for i, case in enumerate(cases)
        }


@dataclass(frozen=True)
class PipelinePreprocessor:
    """Frames as a `tokenizer.json` says. With no such file, it only cuts and pads."""

    tokenizer: LoadedTokenizer
    # The file's own sections.
    padding: dict[str, Any]
    truncation: dict[str, Any]

    @property
    def default_length(self) -> int | None:
        return self.truncation.get("max_length") or self.padding.get("length")

    def template(self, length: int) -> InputTemplate:
        return replace(
            pipeline_template(self.tokenizer.whole),
            length=length,
            truncation_side=self.truncation.get("direction", "right"),
            padding_side=self.padding.get("direction", "right"),
            pad_id=self.padding.get("pad_id", 0),
        )

    def features(self, cases: Sequence[Case], template: InputTemplate) -> dict[Case, Features]:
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


def padded(values: list[int], template: InputTemplate, fill: int = 0) -> np.ndarray:
    padding = [fill] * (template.length - len(values))
    return np.array(padding + values if template.padding_side == "left" else values + padding)


def pipeline_template(pipeline: Pipeline, has_segments: bool = True) -> InputTemplate:
    """Runs the pipeline's post-processor on texts of one token each."""
    if not pipeline.is_standard:
        return InputTemplate()
    model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    bare = Pipeline.from_parts(model, post_processor=pipeline.config["post_processor"])
    probe = Tokenizer.from_str(bare.text)

    def slots(pair: str | None) -> tuple[Slot, ...]:
        framed, places = probe.encode("a", pair), iter((FIRST, SECOND))
        marked = zip(framed.ids, framed.type_ids, framed.special_tokens_mask, strict=True)
        return tuple(Slot(i if added else next(places), t * has_segments) for i, t, added in marked)

    return InputTemplate(slots(None), slots("a"))
