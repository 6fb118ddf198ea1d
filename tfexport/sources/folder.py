"""A source on disk. Its KerasHub objects load on first use."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import keras
import keras_hub

from tfexport.errors import InputError, TfexportError, UnsupportedError, brief
from tfexport.progress import log
from tfexport.sources.files import read_json
from tfexport.sources.kerashub import coverage, encoders
from tfexport.sources.locate import Location
from tfexport.sources.publisher import Publisher
from tfexport.sources.screening import screen_preset
from tfexport.sources.source import Source, origin_of
from tfexport.sources.transformers_encoders import FAMILIES

models = keras_hub.models


class FolderSource(Source):
    """A KerasHub preset folder, a Transformers or Diffusers folder, or a `tokenizer.json`."""

    def __init__(self, requested: str, location: Location) -> None:
        super().__init__(location.name, origin_of(requested, location.used, location.revision))
        self._path = location.path
        self._preset = location.handle or str(location.path)
        self._config = read_json(self._path / "config.json")
        is_keras = "registered_name" in self._config
        self.may_be_tuned = is_keras and not location.is_builtin_preset
        if is_keras:
            screen_preset(self._path)
        else:
            self.publisher = Publisher(self._path)
            self._config = self.publisher.config
            # KerasHub has no converter for CLIP, so there is nothing of its own to follow.
            is_clip = str(self._config.get("model_type")).startswith("clip")
            follows_keras = location.named_for_keras and not is_clip
            self.default_match = "preset" if follows_keras else "original"
            if not self._config and not self.publisher.pipeline:
                raise InputError(
                    f"{location.used} has neither config.json nor a tokenizer. Give the folder "
                    "that `save_to_preset` or `save_pretrained` wrote."
                )

    @contextmanager
    def _loading(self, what: str, fix: str) -> Iterator[None]:
        try:
            yield
        except TfexportError:
            raise
        except Exception as error:
            # A broken or foreign folder fails inside KerasHub with any type of exception.
            raise UnsupportedError(
                f"KerasHub cannot load the {what} of {self.origin['used']}: {brief(error)} {fix}"
            ) from error

    @cached_property
    def _bare_tokenizer(self) -> Any:
        fix = "Check that the folder is whole."
        if self.publisher:
            fix = "Its tokenizer.json alone exports with --match original --tokenizer-only."
        files = self.publisher.with_vocabulary_files() if self.publisher else nullcontext()
        with self._loading("tokenizer", fix), files as folder:
            return keras_hub.tokenizers.Tokenizer.from_preset(str(folder or self._preset))

    @property
    def tokenizer(self) -> Any:
        return self.preprocessor.tokenizer if self.preprocessor else self._bare_tokenizer

    @cached_property
    def preprocessor(self) -> Any | None:
        try:
            cls = coverage.preprocessor_class(self._bare_tokenizer)
        except UnsupportedError:
            if not self.publisher:
                raise
            log.info("KerasHub has no preprocessor for this source, so its tokenizer frames text")
            return None
        if cls is None:
            return None
        with self._loading("preprocessor", "If it is a custom class, export it from Python."):
            is_own = not self.publisher and cls.backbone_cls is self._bare_tokenizer.backbone_cls
            return cls.from_preset(self._preset) if is_own else cls(self._bare_tokenizer)

    @property
    def has_model(self) -> bool:
        return bool(self._config)

    def backbone(self) -> Any:
        arguments: dict[str, Any] = {"dtype": "float32"}
        if self.publisher:
            if self.publisher.config.get("model_type") not in FAMILIES:
                self.publisher.require_language_model()
            if self.default_match == "original":
                arguments |= self.publisher.backbone_arguments()
            if not self.publisher.has_weights:
                raise UnsupportedError(
                    f"{self.origin['used']} has no model.safetensors, and pickled weights could "
                    "run code. Convert them to safetensors, or use --tokenizer-only."
                )
        with self._loading("model", "Use --tokenizer-only to export the tokenizer alone."):
            if self._task_class:
                coverage.require_covered_task(self._task_class)
            if self.preprocessor and self.preprocessor.backbone_cls:
                coverage.require_covered(self.preprocessor.backbone_cls)
            backbone = models.Backbone.from_preset(self._preset, **arguments)
        return coverage.text_model(backbone)

    @property
    def _task_class(self) -> Any | None:
        task = read_json(self._path / "task.json")
        return keras.saving.get_registered_object(task["registered_name"]) if task else None

    def task(self) -> Any | None:
        with self._loading("model", "Use --tokenizer-only to export the tokenizer alone."):
            if not ((cls := self._task_class) and coverage.has_head(cls)):
                return None
            coverage.require_covered(cls.backbone_cls)
            has_weights = (self._path / "task.weights.h5").is_file()
            self.lacks_head = issubclass(cls, models.TextClassifier) and not has_weights
            if self.lacks_head:
                return None
            return encoders.task_in_float32(cls.from_preset(self._preset, dtype="float32"))
