"""A KerasHub preset folder. Its objects load on first use."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import keras_hub

from tfexport.errors import TfexportError, UnservableHeadError, UnsupportedError, brief
from tfexport.files import read_json
from tfexport.format.options import Graph
from tfexport.models.families.base import for_keras_class
from tfexport.models.kerashub import tasks
from tfexport.models.kerashub.preprocessors import preprocessor_class
from tfexport.models.kerashub.versions import NEWEST, upgrade_advice
from tfexport.sources.keras.model import LoadedModel, read_keras_model, reason_to_trace
from tfexport.sources.keras.screening import screen_preset
from tfexport.sources.locate import Location
from tfexport.sources.source import Source
from tfexport.sources.tokenizer import LoadedTokenizer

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


def saved_layer(folder: Path) -> Any:
    """What a preprocessor's or tokenizer's own `save_to_preset` wrote, with no backbone."""
    screen_preset(folder)
    config = read_json(folder / "preprocessor.json") or read_json(folder / "tokenizer.json")
    with keras_hub_loading(f"the tokenizer of {folder}", "Check that the folder is whole."):
        layer = keras.saving.deserialize_keras_object(config, safe_mode=True)
        layer.load_preset_assets(str(folder))
    return layer


class PresetSource(Source):
    def __init__(self, requested: str, location: Location) -> None:
        super().__init__(location.name, requested, location.used, location.revision)
        self._location, self._path = location, location.path
        self._preset = location.handle or str(location.path)
        screen_preset(self._path)
        if not location.is_published_preset:
            self.follow_training()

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

    def _read_model(
        self, tokenizer: LoadedTokenizer, graph: Graph, backbone_only: bool
    ) -> LoadedModel:
        with self._loading("model", "Use --tokenizer-only to export the tokenizer alone."):
            task = self._saved_class("task.json")
            drops_head = backbone_only and task and not issubclass(task, models.CausalLM)
            held = self._load(None if drops_head else task, graph)
        found = read_keras_model(held, graph, self.keras_preprocessor)
        return replace(found, left_out=[task.__name__]) if task and drops_head else found

    def user_task(self) -> Any | None:
        """The saved task, if it is of a class that the calling program has registered."""
        with self._loading("model", "Use --tokenizer-only to export the tokenizer alone."):
            task = self._saved_class("task.json")
            return self._load_task(task) if task and not tasks.is_stock(task) else None

    def _load_task(self, task: Any) -> Any:
        self._location.fetch_weights()
        return task.from_preset(self._preset, dtype="float32")

    def _load(self, task: Any | None, graph: Graph) -> Any:
        """Returns an instance of the class `task`, or the backbone where that says it all."""
        backbone = self._saved_class("config.json")
        for cls in filter(None, (task, backbone)):
            tasks.require_text_model(cls)
        is_tuned = graph != "traced"
        try:
            for_keras_class(backbone or object)
        except UnsupportedError as error:
            is_tuned = not reason_to_trace(error, graph)
        self._location.fetch_weights()
        needs_weights = task and tasks.is_a_kind(task, "TextClassifier", "MaskedLM")
        if task and needs_weights and not (self._path / "task.weights.h5").is_file():
            raise UnservableHeadError(
                task.__name__,
                "the preset has no task.weights.h5, so it would be random. Save the trained task "
                "with `save_to_preset`",
            )
        if task and (
            needs_weights
            or tasks.has_head(task)
            or (issubclass(task, models.CausalLM) and not is_tuned)
        ):
            return self._load_task(task)
        return models.Backbone.from_preset(self._preset, dtype="float32")
