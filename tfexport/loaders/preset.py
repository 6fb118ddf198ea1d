"""A KerasHub preset folder. Its objects load on first use."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import keras
import keras_hub

from tfexport.architectures.base import for_keras_class
from tfexport.errors import TfexportError, UnsupportedError, brief
from tfexport.files import read_json
from tfexport.kerashub.preprocessors import preprocessor_class
from tfexport.kerashub.versions import NEWEST, upgrade_advice
from tfexport.loaders.locate import Location
from tfexport.loaders.screening import screen_preset
from tfexport.loaders.source import Source, has_head, require_covered_task

models = keras_hub.models


@contextmanager
def keras_hub_loading(what: str, fix: str, version: object = NEWEST) -> Iterator[None]:
    try:
        yield
    except TfexportError:
        raise
    except Exception as error:
        # A broken or foreign folder fails inside KerasHub with any type of exception.
        cause = f"it needs the setting {error}." if isinstance(error, KeyError) else brief(error)
        raise UnsupportedError(
            f"KerasHub cannot load {what}: {cause} {fix}{upgrade_advice(version)}"
        ) from error


class PresetSource(Source):
    def __init__(self, requested: str, location: Location) -> None:
        super().__init__(location.name, requested, location.used, location.revision)
        self._location, self._path = location, location.path
        self._preset = location.handle or str(location.path)
        self.may_be_tuned = not location.is_builtin_preset
        screen_preset(self._path)

    def _loading(self, part: str, fix: str) -> Any:
        saved_with = read_json(self._path / "metadata.json").get("keras_hub_version", NEWEST)
        return keras_hub_loading(f"the {part} of {self._location.used}", fix, saved_with)

    @cached_property
    def _bare_tokenizer(self) -> Any:
        with self._loading("tokenizer", "Check that the folder is whole."):
            return keras_hub.tokenizers.Tokenizer.from_preset(self._preset)

    @property
    def keras_tokenizer(self) -> Any:
        layer = self.keras_preprocessor
        return layer.tokenizer if layer else self._bare_tokenizer

    @cached_property
    def keras_preprocessor(self) -> Any | None:
        if not (cls := preprocessor_class(tokenizer := self._bare_tokenizer)):
            return None
        # With no such file, `from_preset` would ask for an image converter, which text can lack.
        is_saved = (self._path / "preprocessor.json").is_file()
        with self._loading("preprocessor", "If it is a custom class, export it from Python."):
            is_own = is_saved and cls.backbone_cls is tokenizer.backbone_cls
            return cls.from_preset(self._preset) if is_own else cls(tokenizer)

    def _saved_class(self, file: str) -> Any | None:
        config = read_json(self._path / file)
        return keras.saving.get_registered_object(config["registered_name"]) if config else None

    def _keras_model(self) -> Any:
        with self._loading("model", "Use --tokenizer-only to export the tokenizer alone."):
            if task := self._saved_class("task.json"):
                require_covered_task(task)
            if backbone := self._saved_class("config.json"):
                for_keras_class(backbone)
            self._location.fetch_weights()
            if task and has_head(task):
                is_whole = (self._path / "task.weights.h5").is_file()
                if is_whole or not issubclass(task, models.TextClassifier):
                    return task.from_preset(self._preset, dtype="float32")
                self.cautions.append(
                    "This preset describes a classifier but has no task.weights.h5, so its head "
                    "would be random. classify is left out. Save the trained task with "
                    "`save_to_preset`."
                )
            return models.Backbone.from_preset(self._preset, dtype="float32")
