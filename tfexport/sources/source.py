"""One interface over every kind of source. Unless a kind says otherwise, KerasHub decides."""

from dataclasses import replace
from functools import partial
from typing import Any

import keras_hub

from tfexport.errors import UnsupportedError
from tfexport.format.options import Graph, Match
from tfexport.models.decoding.settings import GenerationSettings
from tfexport.models.kerashub import preprocessors, tokenizers
from tfexport.models.kerashub.training import training_match
from tfexport.models.kerashub.versions import upgrade_advice
from tfexport.models.traced.user_model import text_layers
from tfexport.progress import log
from tfexport.sources.chat import LoadedChat
from tfexport.sources.keras.model import LoadedModel, read_keras_model
from tfexport.sources.preprocessors import (
    KerasPreprocessor,
    PipelinePreprocessor,
    Preprocessor,
    pipeline_template,
)
from tfexport.sources.references import keras_tokenizers
from tfexport.sources.references.pipelines import pipeline_reference
from tfexport.sources.tokenizer import NO_PIPELINE, LoadedTokenizer
from tfexport.tokenizer.input_template import FIRST, InputTemplate, slots

_MADE_BY = {"preset": "by calling the layer from Python", "tf-data": "under tf.data"}


class Source:
    def __init__(self, name: str, requested: str, used: str, revision: str | None = None) -> None:
        self.name = name
        # For the manifest: what was asked for, and what was really read.
        self.origin = {"requested": requested, "used": used, "revision": revision}
        self.default_match: Match = "preset"
        # Whether its tokenizer gives the same ids however it is called, in `fit()` too.
        self.has_one_tokenization = False
        # Whether it can be read in any match but its default.
        self.has_other_matches = True
        # What the user must be told if the default match is taken, where that is a guess.
        self.match_caution: str | None = None
        self.has_model = True
        self.was_given_preprocessor = False
        # Whether it is known how a text is framed for the model, as `preprocess` must know.
        self.frames_text = True
        # A Keras model in the place of the source's own, and the layer that was given with it.
        self.attached: Any = None
        self.attached_preprocessor: Any = None
        # The one that the user gave, which takes the place of the source's own.
        self.chat_template: str | None = None
        # What the user must be told. Reading the model may add to it.
        self.cautions: list[str] = []
        self._tokenizers: dict[tuple[Match, bool], LoadedTokenizer] = {}

    @property
    def keras_tokenizer(self) -> Any:
        raise NotImplementedError

    @property
    def keras_preprocessor(self) -> Any | None:
        raise NotImplementedError

    def attach(self, model: Any, preprocessor: Any | None, name: str | None) -> None:
        """The source then gives only the tokenizer."""
        kind, self.name = type(model).__name__, name or model.name
        self.origin = {"requested": kind, "used": kind, "revision": None}
        self.attached, self.attached_preprocessor, self.has_model = model, preprocessor, True
        if self.default_match == "original" or self.has_one_tokenization:
            return
        if isinstance(model, keras_hub.models.Task):
            self.follow_training(model if model.preprocessor else None)
        elif text_layers(model):
            # Keras traces the whole model to train it, and the tokenizer with it.
            self.default_match, self.match_caution = "tf-data", None
        else:
            self.follow_training()
            other = "preset" if self.default_match == "tf-data" else "tf-data"
            self.match_caution = (
                f"This {kind} takes ids, so the export has those that KerasHub's fit() would feed "
                f"it ({self.default_match}). If you made them {_MADE_BY[other]}, use --match "
                f"{other}."
            )

    def follow_training(self, task: Any | None = None) -> None:
        """Makes the ids of `fit()` and `predict()` the default."""
        self.default_match = training_match(task)
        if self.default_match == "preset":
            self.match_caution = (
                "With grain installed, fit() calls the preprocessor from Python, and the export "
                "has those ids. If you gave fit() a tf.data.Dataset, or trained without grain, use "
                "--match tf-data."
            )

    def tokenizer(self, match: Match | None = None, parse_special: bool = True) -> LoadedTokenizer:
        if (key := (match or self.default_match, parse_special)) not in self._tokenizers:
            self._tokenizers[key] = self._read_tokenizer(*key)
        return self._tokenizers[key]

    def forget_tokenizers(self) -> None:
        """Frees those that no one else holds. A large vocabulary takes 0.2 GB in each mode."""
        self._tokenizers.clear()

    def _read_tokenizer(self, match: Match, parse_special: bool) -> LoadedTokenizer:
        live = partial(
            keras_tokenizers.live_reference, self.keras_tokenizer, parse_special=parse_special
        )
        pipeline = tokenizers.pipeline_of(self.keras_tokenizer, match)
        reference = pipeline_reference if match == "original" else live
        return LoadedTokenizer(match, pipeline, parse_special, reference, self.keras_tokenizer)

    def tracked_tokenizer(self) -> LoadedTokenizer:
        """KerasHub's own graph. Its pipeline is empty for a class that we cannot describe."""
        own, pipeline = self.keras_tokenizer, NO_PIPELINE
        if not tokenizers.obstacle(own):
            pipeline = tokenizers.pipeline_of(own, "tf-data")
        reference = keras_tokenizers.graph_reference(tokenizers.plain_twin(own))
        return LoadedTokenizer("keras-graph", pipeline, True, lambda _: reference, own)

    def preprocessor(self, tokenizer: LoadedTokenizer) -> Preprocessor:
        if layer := self.keras_preprocessor:
            try:
                (found := KerasPreprocessor(layer, tokenizer)).template(2)
                return found
            except UnsupportedError:
                if self.was_given_preprocessor:
                    raise
                name = type(layer).__name__
                log.warning("%s cannot be served, so preprocess frames as the tokenizer does", name)
        return PipelinePreprocessor(tokenizer, {}, {})

    def tokenizer_cautions(self, tokenizer: LoadedTokenizer) -> list[str]:
        return []

    def chat(self, tokenizer: LoadedTokenizer) -> LoadedChat | None:
        """Returns the chat template that goes with `tokenizer`, if there is one."""
        if self.chat_template is None:
            return None
        return LoadedChat({"default": self.chat_template}, tokenizer)

    def model(
        self, tokenizer: LoadedTokenizer, graph: Graph, backbone_only: bool = False
    ) -> LoadedModel:
        if self.attached is None:
            return self._read_model(tokenizer, graph, backbone_only)
        preprocessor = tokenizer.keras and self.keras_preprocessor
        return read_keras_model(self.attached, graph, preprocessor, backbone_only)

    def _read_model(
        self, tokenizer: LoadedTokenizer, graph: Graph, backbone_only: bool
    ) -> LoadedModel:
        raise NotImplementedError

    def generation(self, tokenizer: LoadedTokenizer, model: LoadedModel) -> GenerationSettings:
        """Its prompt's `length` is for the caller to set."""
        own = self.keras_tokenizer
        skipped = tuple(sorted(map(int, own.special_token_ids)))

        def decode(ids: list[int]) -> str:
            """Does what the preprocessor's `generate_postprocess` does."""
            return keras_tokenizers.detokenized(own, [x for x in ids if x not in skipped])

        return replace(self._start_and_end(tokenizer, model), skipped_ids=skipped, decode=decode)

    def _start_and_end(self, tokenizer: LoadedTokenizer, model: LoadedModel) -> GenerationSettings:
        own, layer = self.keras_tokenizer, self.keras_preprocessor
        ends = [getattr(own, name, None) for name in ("end_token_id", "end_token2_id")]
        ends += map(tokenizer.whole.ids.get, model.stop_tokens)
        end_ids = tuple(sorted({id_ for id_ in ends if id_ is not None}))
        prompt, starts = preprocessors.generation_prompts(layer) if layer else (InputTemplate(), [])
        if starts:
            forced = starts[1] if len(starts) > 1 else None
            return GenerationSettings(prompt, starts[0], end_ids, forced)
        if model.network.is_seq2seq:
            raise UnsupportedError(
                "A sequence-to-sequence model needs its Seq2SeqLMPreprocessor, which says how its "
                f"decoder starts. Attach one, or use --tokenizer-only.{upgrade_advice()}"
            )
        if tokenizer.match == "original" and tokenizer.whole.is_standard:
            prompt = InputTemplate(slots([*pipeline_template(tokenizer.whole).prefix, FIRST]))
        return GenerationSettings(prompt, getattr(own, "start_token_id", None), end_ids)
