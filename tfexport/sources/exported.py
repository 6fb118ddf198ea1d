"""Opens an export's folder as the preprocessor of a model that was trained on its ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from tfexport.errors import InputError, UnsupportedError
from tfexport.files import read_json, user_path
from tfexport.format.manifest import Manifest, has_manifest
from tfexport.format.manifest_sections import SourceInfo
from tfexport.format.options import Match
from tfexport.format.versions import find_version, versions
from tfexport.models.decoding.settings import GenerationSettings
from tfexport.sources.chat import LoadedChat
from tfexport.sources.keras.model import LoadedModel
from tfexport.sources.preprocessors import Case, Preprocessor, padded
from tfexport.sources.references.expected import PREPROCESSOR, Expected
from tfexport.sources.references.models import Features
from tfexport.sources.references.pipelines import decoding_reference, entries_of, pipeline_reference
from tfexport.sources.source import Source
from tfexport.sources.tokenizer import LoadedTokenizer
from tfexport.tokenizer.input_template import FIRST, InputTemplate, slots


def is_export(path: Path) -> bool:
    """Tells whether `path` is an export's folder, or one of its versions."""
    return has_manifest(path) or any(map(has_manifest, versions(path).values()))


@dataclass(frozen=True, kw_only=True, eq=False)
class ExportSource(Source):
    """This gives the export's tokenizer, its special tokens round a text, and its chat template."""

    _manifest: Manifest
    _template: InputTemplate
    _tokenizer: LoadedTokenizer

    @classmethod
    def from_path(cls, requested: str) -> Self:
        folder = find_version(user_path(requested))
        manifest = Manifest.read(folder)
        pipeline = Expected.read(folder).pipeline
        stored = read_json(folder / PREPROCESSOR)
        if not (pipeline and stored):
            raise InputError(
                f"{requested} does not say how it frames a text, so it cannot be a preprocessor. "
                f"Export it again, or give its own source, {manifest.source.requested}."
            )
        tokenizer = LoadedTokenizer(
            manifest.match,
            pipeline,
            manifest.special_tokens == "parse",
            pipeline_reference,
            stored_special_tokens=stored["special_tokens_map"],
        )
        return cls(
            name=manifest.name,
            origin=SourceInfo(requested, requested),
            default_match=manifest.match,  # type: ignore[arg-type]
            has_model=False,
            has_one_tokenization=True,
            has_other_matches=False,
            _manifest=manifest,
            _template=InputTemplate.from_stored(stored["template"]),
            _tokenizer=tokenizer,
        )

    def _read_tokenizer(self, match: Match, parse_special: bool) -> LoadedTokenizer:
        stored = self._tokenizer
        if (match, parse_special) != (stored.match, stored.parse_special):
            raise InputError(
                f"The preprocessor was exported with --match {stored.match} and --special-tokens "
                f"{self._manifest.special_tokens}. Give the same."
            )
        return stored

    def tracked_tokenizer(self) -> LoadedTokenizer:
        raise InputError("An export holds no KerasHub graph to track. Leave out --cache track.")

    def preprocessor(self, tokenizer: LoadedTokenizer) -> Preprocessor:
        return _StoredPreprocessor(tokenizer, self._template)

    def chat(self, tokenizer: LoadedTokenizer) -> LoadedChat | None:
        if self.chat_template is not None or not (chat := self._manifest.chat):
            return super().chat(tokenizer)
        templates = {"default": chat.template, "tool_use": chat.tool_template}
        return LoadedChat({name: text for name, text in templates.items() if text}, tokenizer)

    def generation(self, tokenizer: LoadedTokenizer, model: LoadedModel) -> GenerationSettings:
        """Starts a prompt, and ends a reply, as in the records that `distill` writes."""
        if model.network.is_seq2seq:
            raise UnsupportedError(
                "An export does not say how a sequence-to-sequence decoder starts.",
                "Give the model's Seq2SeqLMPreprocessor as its preprocessor.",
            )
        stored = self._manifest.model
        prefix = stored.prompt_prefix if stored else self._template.prefix
        ends = {tokenizer.end_id, *(stored.end_ids if stored else ())}
        skipped = set(tokenizer.control_tokens.values())
        vocabulary = entries_of(tokenizer.pipeline)
        library_decode = decoding_reference(tokenizer.pipeline)

        def decode(ids: list[int]) -> str:
            ids = [id_ for id_ in ids if id_ in vocabulary and id_ not in skipped]
            if library_decode:
                return library_decode(ids)
            return b"".join(vocabulary[id_][1] for id_ in ids).decode(errors="replace")

        return GenerationSettings(
            InputTemplate(slots([*prefix, FIRST])),
            tokenizer.full_pipeline.ids.get(tokenizer.special_tokens_map.get("bos_token", "")),
            tuple(sorted(id_ for id_ in ends if id_ is not None)),
            skipped_ids=tuple(sorted(skipped)),
            decode=decode,
        )


@dataclass(frozen=True)
class _StoredPreprocessor:
    """This frames a text with the template that an export has stored."""

    tokenizer: LoadedTokenizer
    stored: InputTemplate

    @property
    def default_length(self) -> int:
        return self.stored.length

    def template(self, length: int) -> InputTemplate:
        return replace(self.stored, length=length)

    def features(self, cases: Sequence[Case], template: InputTemplate) -> dict[Case, Features]:
        """Returns the features of each text, each `[length]`."""
        rows = self.tokenizer.reference([text for (text,) in cases])
        return {case: _features(ids, template) for case, ids in zip(cases, rows, strict=True)}


def _features(ids: list[int], template: InputTemplate) -> Features:
    """Frames a text in plain Python, as the graph's reference. Each feature is `[length]`."""
    extra = max(len(ids) - template.room(), 0)
    ids = ids[extra:] if template.truncation_side == "left" else ids[: len(ids) - extra]
    framed: list[tuple[int, int]] = []
    for slot in template.single:
        slot_ids = ids if slot.id == FIRST else [slot.id]
        framed += [(id_, slot.segment) for id_ in slot_ids]
    framed = framed[: template.length]
    token_ids = padded([id_ for id_, _ in framed], template, template.pad_id)
    mask = padded([1] * len(framed), template) * np.not_equal(token_ids, template.masked_id)
    features: Features = {}
    for prefix in template.feature_prefixes:
        features |= {f"{prefix}token_ids": token_ids, f"{prefix}padding_mask": mask}
    if template.pad_segment is not None:
        segments = [segment for _, segment in framed]
        features["segment_ids"] = padded(segments, template, template.pad_segment)
    return features
