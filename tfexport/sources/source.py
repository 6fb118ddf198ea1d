"""One interface over every kind of source, and the kind that is already in memory."""

from functools import cached_property
from typing import Any

import keras_hub

from tfexport.errors import InputError
from tfexport.options import Match
from tfexport.sources.kerashub import coverage, encoders, tokenizers
from tfexport.sources.publisher import Publisher
from tfexport.tokenizer.pipeline import Pipeline

models = keras_hub.models


class Source:
    def __init__(self, name: str, origin: dict[str, Any]) -> None:
        self.name = name
        # For the manifest: what was asked for, and what was really read.
        self.origin = origin
        self.publisher: Publisher | None = None
        self.default_match: Match = "preset"
        self.may_be_tuned = True
        # Whether it describes a classifier whose head has no weights.
        self.lacks_head = False
        self.was_given_preprocessor = False

    @property
    def tokenizer(self) -> Any:
        raise NotImplementedError

    @property
    def preprocessor(self) -> Any | None:
        raise NotImplementedError

    @property
    def has_model(self) -> bool:
        raise NotImplementedError

    def backbone(self) -> Any:
        """The text model in float32. Raises if our encoder and decoder do not cover it."""
        raise NotImplementedError

    def task(self) -> Any | None:
        """The KerasHub classifier or sentence embedder in float32, if this source is one."""
        raise NotImplementedError

    def pipeline(self, match: Match) -> Pipeline:
        if match != "original" or not self.publisher:
            return tokenizers.pipeline_of(self.tokenizer, match)
        return self.publisher.pipeline or self.publisher.configured(
            tokenizers.pipeline_of(self.tokenizer, match)
        )


class ObjectSource(Source):
    """A KerasHub task, preprocessor or tokenizer in memory."""

    def __init__(self, held: Any, name: str | None = None, path: str | None = None) -> None:
        kind = type(held).__name__
        super().__init__(name or getattr(held, "name", kind), origin_of(path or kind, path or kind))
        self._task = held if isinstance(held, models.Task) else None
        layer = held.preprocessor if self._task else held
        self._preprocessor = layer if isinstance(layer, models.Preprocessor) else None
        self._tokenizer = layer.tokenizer if self._preprocessor else layer
        if isinstance(held, models.MaskedLM) and self._preprocessor:
            # Its own preprocessor masks tokens at random.
            cls = coverage.preprocessor_class(self._tokenizer)
            self._preprocessor = cls and cls(self._tokenizer, layer.sequence_length)
        self.was_given_preprocessor = self._preprocessor is not None
        if not isinstance(self._tokenizer, keras_hub.tokenizers.Tokenizer):
            raise InputError(
                f"This {kind} holds no KerasHub tokenizer. Give a tokenizer, a preprocessor, or "
                "a task with its `preprocessor` attached."
            )

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer

    @cached_property
    def preprocessor(self) -> Any | None:
        if self._preprocessor:
            return self._preprocessor
        cls = coverage.preprocessor_class(self._tokenizer)
        return cls(tokenizers.plain_twin(self._tokenizer)) if cls else None

    @property
    def has_model(self) -> bool:
        return self._task is not None

    def backbone(self) -> Any:
        assert self._task is not None
        coverage.require_covered_task(type(self._task))
        return coverage.text_model(self._task.backbone)

    def task(self) -> Any | None:
        if not (self._task and coverage.has_head(type(self._task))):
            return None
        coverage.require_covered(type(self._task.backbone))
        return encoders.task_in_float32(self._task)


def origin_of(requested: str, used: str, revision: str | None = None) -> dict[str, Any]:
    return {"requested": requested, "used": used, "revision": revision}
