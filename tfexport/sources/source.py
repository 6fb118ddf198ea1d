"""Defines `Source`, the interface to every kind of source. Its defaults follow KerasHub."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import keras_hub

from tfexport.errors import InputError, UnsupportedError
from tfexport.format.export_options import ExportOptions
from tfexport.format.manifest_sections import SourceInfo
from tfexport.format.options import Match
from tfexport.models.decoding.settings import GenerationSettings
from tfexport.models.kerashub import preprocessors, tokenizers
from tfexport.models.kerashub.training import training_match
from tfexport.models.kerashub.versions import upgrade_advice
from tfexport.models.traced.user_model import text_layers
from tfexport.progress import log
from tfexport.sources.chat import LoadedChat
from tfexport.sources.keras.model import LoadedModel, read_keras_model
from tfexport.sources.preprocessors import (
    TRIAL_LENGTH,
    KerasPreprocessor,
    PipelinePreprocessor,
    Preprocessor,
    pipeline_template,
)
from tfexport.sources.references import keras_tokenizers
from tfexport.sources.references.pipelines import pipeline_reference
from tfexport.sources.tokenizer import NO_PIPELINE, LoadedTokenizer
from tfexport.tokenizer.input_template import FIRST, InputTemplate, slots

NO_LANGUAGES = (
    "--source-language and --target-language are for a tokenizer that has language codes, as those "
    "of NLLB and mBART do. Leave them out."
)
# How a user gets the ids of each match from KerasHub.
_MADE_BY = {"preset": "by calling the layer from Python", "tf-data": "under tf.data"}


@dataclass(frozen=True, kw_only=True, eq=False)
class Source:
    """A source is what the user gave to export. It reads its tokenizer and model on demand."""

    name: str
    # The manifest's `source` section, from `origin_of`.
    origin: SourceInfo
    default_match: Match = "preset"
    # Whether its tokenizer gives the same ids however it is called, in `fit()` too.
    has_one_tokenization: bool = False
    # Whether it can be read in any match but its default.
    has_other_matches: bool = True
    # What the user must be told if the default match is taken, where that is a guess.
    match_warning: str | None = None
    has_model: bool = True
    # Whether the user chose the preprocessor, so that no other may take its place.
    was_given_preprocessor: bool = False
    # Whether it is known which special tokens go round a text, as `preprocess` must know.
    frames_text: bool = True
    # A Keras model in the place of the source's own, and the layer that was given with it.
    attached: Any = None
    attached_preprocessor: Any = None
    # The chat template that the user gave, which takes the place of the source's own.
    chat_template: str | None = None

    @property
    def keras_tokenizer(self) -> Any:
        """Returns the Keras layer that tokenizes."""
        raise NotImplementedError

    @property
    def keras_preprocessor(self) -> Any | None:
        """Returns the KerasHub preprocessor that goes with `keras_tokenizer`, if there is one."""
        raise NotImplementedError

    def with_attached(self, model: Any, preprocessor: Any | None, name: str | None) -> Self:
        """Returns a copy that has the Keras `model` as its model, and keeps its tokenizer."""
        class_name = type(model).__name__
        source = replace(
            self,
            name=name or model.name,
            origin=SourceInfo(class_name, class_name),
            attached=model,
            attached_preprocessor=preprocessor,
            has_model=True,
        )
        if self.default_match == "original" or self.has_one_tokenization:
            return source
        if isinstance(model, keras_hub.models.Task):
            return source.with_training_match(model if model.preprocessor else None)
        if text_layers(model):
            # Keras traces the whole model to train it, and the tokenizer with it.
            return replace(source, default_match="tf-data", match_warning=None)
        match = training_match()
        other = "preset" if match == "tf-data" else "tf-data"
        caution = (
            f"This {class_name} takes ids, so the export has those that KerasHub's fit() would "
            f"feed it ({match}). If you made them {_MADE_BY[other]}, use --match {other}."
        )
        return replace(source, default_match=match, match_warning=caution)

    def with_languages(self, source: str | None, target: str | None) -> Self:
        """Returns a copy that translates between these languages."""
        raise InputError(NO_LANGUAGES)

    def with_training_match(self, task: Any | None = None) -> Self:
        """Returns a copy whose default match gives the ids of `fit()` and `predict()`."""
        match = training_match(task)
        if match != "preset":
            return replace(self, default_match=match)
        caution = (
            "With grain installed, fit() calls the preprocessor from Python, and the export has "
            "those ids. If you gave fit() a tf.data.Dataset, or trained without grain, use "
            "--match tf-data."
        )
        return replace(self, default_match=match, match_warning=caution)

    @cached_property
    def _tokenizers(self) -> dict[tuple[Match, bool], LoadedTokenizer]:
        """Holds what `tokenizer` has read, by its arguments."""
        return {}

    def tokenizer(self, match: Match | None = None, parse_special: bool = True) -> LoadedTokenizer:
        """Returns the tokenizer in `match`, or in the default match. Each is read once."""
        key = (match or self.default_match, parse_special)
        if key not in self._tokenizers:
            self._tokenizers[key] = self._read_tokenizer(*key)
        return self._tokenizers[key]

    def forget_tokenizers(self) -> None:
        """Frees the tokenizers that no one else holds. A large one takes 0.2 GB in each match."""
        self._tokenizers.clear()

    def _read_tokenizer(self, match: Match, parse_special: bool) -> LoadedTokenizer:
        live = partial(
            keras_tokenizers.live_reference, self.keras_tokenizer, parse_special=parse_special
        )
        pipeline = tokenizers.pipeline_of(self.keras_tokenizer, match)
        reference = pipeline_reference if match == "original" else live
        return LoadedTokenizer(match, pipeline, parse_special, reference, self.keras_tokenizer)

    def tracked_tokenizer(self) -> LoadedTokenizer:
        """Returns the tokenizer as KerasHub's own graph, which `--cache track` exports.

        Its pipeline is empty for a class that tfexport cannot describe.
        """
        layer = self.keras_tokenizer
        pipeline = NO_PIPELINE
        if not tokenizers.why_not_rebuilt(layer):
            pipeline = tokenizers.pipeline_of(layer, "tf-data")
        reference = keras_tokenizers.graph_reference(tokenizers.unpadded_copy(layer))
        return LoadedTokenizer("keras-graph", pipeline, True, lambda _: reference, layer)

    def preprocessor(self, tokenizer: LoadedTokenizer) -> Preprocessor:
        """Returns what adds special tokens to the ids of `tokenizer`, and cuts and pads them."""
        if layer := self.keras_preprocessor:
            preprocessor = KerasPreprocessor(layer, tokenizer)
            try:
                preprocessor.template(TRIAL_LENGTH)
                return preprocessor
            except UnsupportedError:
                if self.was_given_preprocessor:
                    raise
                name = type(layer).__name__
                log.warning("%s cannot be served, so preprocess frames as the tokenizer does", name)
        return PipelinePreprocessor(tokenizer, {}, {})

    def tokenizer_warnings(self, tokenizer: LoadedTokenizer) -> list[str]:
        """Returns what the user must be told about the ids that `tokenizer` gives."""
        return []

    def chat(self, tokenizer: LoadedTokenizer) -> LoadedChat | None:
        """Returns the chat template that goes with `tokenizer`, if there is one."""
        if self.chat_template is None:
            return None
        return LoadedChat({"default": self.chat_template}, tokenizer)

    def model(self, tokenizer: LoadedTokenizer, options: ExportOptions) -> LoadedModel:
        """Reads the attached model, or else the source's own."""
        if self.attached is None:
            return self._read_model(tokenizer, options)
        preprocessor = self.keras_preprocessor if tokenizer.keras else None
        return read_keras_model(self.attached, options.graph, preprocessor, options.backbone_only)

    def _read_model(self, tokenizer: LoadedTokenizer, options: ExportOptions) -> LoadedModel:
        raise NotImplementedError

    def generation(self, tokenizer: LoadedTokenizer, model: LoadedModel) -> GenerationSettings:
        """Returns how generation starts, stops and decodes. The caller sets `prompt.length`."""
        layer = self.keras_tokenizer
        skipped = tuple(sorted(map(int, layer.special_token_ids)))

        def decode(ids: list[int]) -> str:
            """Does what the preprocessor's `generate_postprocess` does."""
            return keras_tokenizers.detokenized(layer, [x for x in ids if x not in skipped])

        return replace(self._start_and_end(tokenizer, model), skipped_ids=skipped, decode=decode)

    def _start_and_end(self, tokenizer: LoadedTokenizer, model: LoadedModel) -> GenerationSettings:
        """Returns the settings that say how a prompt starts and where a reply ends."""
        layer = self.keras_tokenizer
        ends = [getattr(layer, name, None) for name in ("end_token_id", "end_token2_id")]
        ends += map(tokenizer.full_pipeline.ids.get, model.stop_tokens)
        end_ids = tuple(sorted({id_ for id_ in ends if id_ is not None}))
        prompt = InputTemplate()
        if preprocessor := self.keras_preprocessor:
            prompt, decoder_ids = preprocessors.generation_prompts(preprocessor)
            if decoder_ids:
                forced = decoder_ids[1] if len(decoder_ids) > 1 else None
                return GenerationSettings(prompt, decoder_ids[0], end_ids, forced)
        if model.network.is_seq2seq:
            raise UnsupportedError(
                "A sequence-to-sequence model needs its Seq2SeqLMPreprocessor, which says how its "
                "decoder starts.",
                f"Attach one, or use --tokenizer-only.{upgrade_advice()}",
            )
        if tokenizer.match == "original" and tokenizer.full_pipeline.is_standard:
            prompt = InputTemplate(
                slots([*pipeline_template(tokenizer.full_pipeline).prefix, FIRST])
            )
        return GenerationSettings(prompt, getattr(layer, "start_token_id", None), end_ids)
