"""One interface over every kind of source. Unless a kind says otherwise, KerasHub decides."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import keras_hub

from tfexport.architectures.base import for_keras_class
from tfexport.errors import InputError, UnsupportedError
from tfexport.generation.settings import GenerationSettings
from tfexport.kerashub import heads, precision, preprocessors, tokenizers
from tfexport.kerashub.versions import upgrade_advice
from tfexport.loaders.preprocessors import (
    KerasPreprocessor,
    PipelinePreprocessor,
    Preprocessor,
    pipeline_template,
)
from tfexport.loaders.tokenizer import LoadedTokenizer
from tfexport.modeling.weights import Model
from tfexport.options import Match
from tfexport.progress import log
from tfexport.references import keras_tokenizers
from tfexport.references.keras_model import KerasForward
from tfexport.references.models import ModelReference
from tfexport.references.pipelines import pipeline_reference
from tfexport.tokenizer.pipeline import Pipeline
from tfexport.tokenizer.template import FIRST, InputTemplate, slots

models = keras_hub.models


@dataclass(frozen=True)
class LoadedModel:
    architecture: str
    # Not yet read.
    weights: Model
    reference: ModelReference
    # The longest sequence that its config speaks of, and the length that it is usually run at.
    context_window: int | None = None
    usual_length: int | None = None
    # The checkpoint's own defaults for generation, which a request's options replace.
    unapplied_defaults: dict[str, Any] = field(default_factory=dict)
    # Where generation stops, besides the tokenizer's end tokens.
    stop_tokens: tuple[str, ...] = ()


class Source:
    def __init__(self, name: str, requested: str, used: str, revision: str | None = None) -> None:
        self.name = name
        # For the manifest: what was asked for, and what was really read.
        self.origin = {"requested": requested, "used": used, "revision": revision}
        self.default_match: Match = "preset"
        self.may_be_tuned = self.has_model = True
        self.was_given_preprocessor = False
        # What the user must be told. Reading the model may add to it.
        self.cautions: list[str] = []
        self._tokenizers: dict[tuple[Match, bool], LoadedTokenizer] = {}

    @property
    def keras_tokenizer(self) -> Any:
        raise NotImplementedError

    @property
    def keras_preprocessor(self) -> Any | None:
        raise NotImplementedError

    def _keras_model(self) -> Any:
        """A backbone, or a classifier or sentence embedder that holds one."""
        raise NotImplementedError

    def tokenizer(self, match: Match | None = None, parse_special: bool = True) -> LoadedTokenizer:
        if (key := (match or self.default_match, parse_special)) not in self._tokenizers:
            self._tokenizers[key] = self._read_tokenizer(*key)
        return self._tokenizers[key]

    def _read_tokenizer(self, match: Match, parse_special: bool) -> LoadedTokenizer:
        live = partial(
            keras_tokenizers.live_reference, self.keras_tokenizer, parse_special=parse_special
        )
        pipeline = tokenizers.pipeline_of(self.keras_tokenizer, match)
        reference = pipeline_reference if match == "original" else live
        return LoadedTokenizer(match, pipeline, parse_special, reference, self.keras_tokenizer)

    def tracked_tokenizer(self) -> LoadedTokenizer:
        """KerasHub's own graph. Its pipeline is empty for a class that we cannot describe."""
        own, pipeline = (
            self.keras_tokenizer,
            Pipeline.from_parts({"type": "WordLevel", "vocab": {}}),
        )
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

    def chat_tokenizer(self) -> LoadedTokenizer | None:
        """The Transformers tokenizer that holds the source's chat template, if it has one."""
        return None

    def model(self, tokenizer: LoadedTokenizer) -> LoadedModel:
        held = self._keras_model()
        task = precision.task_in_float32(held) if has_head(type(held)) else None
        backbone = task.backbone if task else getattr(held, "text_encoder", held)
        return keras_model(backbone if task else precision.in_float32(backbone), task)

    def generation(self, tokenizer: LoadedTokenizer, model: LoadedModel) -> GenerationSettings:
        """Its prompt's `length` is for the caller to set."""
        own, layer = self.keras_tokenizer, self.keras_preprocessor
        ends = [getattr(own, name, None) for name in ("end_token_id", "end_token2_id")]
        ends += map(tokenizer.whole.ids.get, model.stop_tokens)
        end_ids = tuple(sorted({id_ for id_ in ends if id_ is not None}))
        prompt, starts = preprocessors.generation_prompts(layer) if layer else (InputTemplate(), [])
        if starts:
            return GenerationSettings(prompt, starts[0], end_ids, *starts[1:2])
        if model.weights.is_seq2seq:
            raise UnsupportedError(
                "A sequence-to-sequence model needs its Seq2SeqLMPreprocessor, which says how its "
                f"decoder starts. Attach one, or use --tokenizer-only.{upgrade_advice()}"
            )
        if tokenizer.match == "original" and tokenizer.whole.is_standard:
            prompt = InputTemplate(slots([*pipeline_template(tokenizer.whole).prefix, FIRST]))
        return GenerationSettings(prompt, getattr(own, "start_token_id", None), end_ids)


def keras_model(backbone: Any, task: Any = None) -> LoadedModel:
    architecture = for_keras_class(type(backbone))
    weights = architecture.from_keras(backbone)
    if task:
        sentence = heads.read_sentence_head(task)
        classifier = None if sentence else heads.read_classifier(task)
        weights = weights._replace(sentence=sentence, classifier=classifier)
    forward = KerasForward(backbone, (weights.decoder or weights.body).spec, task)
    names = ("max_sequence_length", "max_position_embeddings", "rope_pretraining_sequence_length")
    return LoadedModel(
        type(task or backbone).__name__,
        weights,
        ModelReference("keras-hub", "KerasHub's model", lambda: nullcontext(forward)),
        context_window=next(filter(None, (getattr(backbone, n, None) for n in names)), None),
        stop_tokens=architecture.keras_stop_tokens,
    )


def has_head(task: type) -> bool:
    # Older versions of KerasHub have no `TextEmbedder`.
    return any(cls.__name__ in ("TextClassifier", "TextEmbedder") for cls in task.__mro__)


def require_covered_task(task: type) -> None:
    if not (issubclass(task, models.CausalLM | models.MaskedLM) or has_head(task)):
        raise UnsupportedError(
            "tfexport serves language models, encoders and classifiers, and this is a "
            f"{task.__name__}. Use --tokenizer-only to export the tokenizer alone."
        )


class ObjectSource(Source):
    """A KerasHub task, preprocessor or tokenizer in memory."""

    def __init__(self, held: Any, name: str | None = None, path: str | None = None) -> None:
        kind = type(held).__name__
        super().__init__(name or getattr(held, "name", kind), path or kind, path or kind)
        self._held, self.has_model = held, isinstance(held, models.Task)
        layer = held.preprocessor if self.has_model else held
        self._preprocessor = layer if isinstance(layer, models.Preprocessor) else None
        self._tokenizer = layer.tokenizer if self._preprocessor else layer
        if isinstance(held, models.MaskedLM) and self._preprocessor:
            # Its own preprocessor masks tokens at random.
            cls = preprocessors.preprocessor_class(self._tokenizer)
            self._preprocessor = cls and cls(self._tokenizer, layer.sequence_length)
        self.was_given_preprocessor = self._preprocessor is not None
        if not isinstance(self._tokenizer, keras_hub.tokenizers.Tokenizer):
            raise InputError(
                f"This {kind} holds no KerasHub tokenizer. Give a tokenizer, a preprocessor, or "
                "a task with its `preprocessor` attached."
            )

    @property
    def keras_tokenizer(self) -> Any:
        return self._tokenizer

    @cached_property
    def keras_preprocessor(self) -> Any | None:
        if self._preprocessor:
            return self._preprocessor
        cls = preprocessors.preprocessor_class(self._tokenizer)
        return cls(tokenizers.plain_twin(self._tokenizer)) if cls else None

    def _keras_model(self) -> Any:
        require_covered_task(type(self._held))
        for_keras_class(type(self._held.backbone))
        return self._held if has_head(type(self._held)) else self._held.backbone
