"""Opens a KerasHub preset folder. Its objects load on first use."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import keras
import keras_hub

from tfexport.errors import TfexportError, UnservableHeadError, UnsupportedError, brief
from tfexport.files import read_json
from tfexport.format.export_options import ExportOptions
from tfexport.format.manifest_sections import SourceInfo
from tfexport.format.options import Graph
from tfexport.models.families.base import UnknownFamilyError, for_keras_class
from tfexport.models.kerashub import tasks
from tfexport.models.kerashub.conversion import NoConverterError
from tfexport.models.kerashub.preprocessors import preprocessor_class
from tfexport.models.kerashub.versions import NEWEST_KERAS_HUB, upgrade_advice
from tfexport.sources.keras.model import LoadedModel, read_keras_model, reason_to_trace
from tfexport.sources.keras.objects import image_model_error
from tfexport.sources.keras.screening import screen_preset
from tfexport.sources.locate import Location
from tfexport.sources.source import Source
from tfexport.sources.tokenizer import LoadedTokenizer

models = keras_hub.models


@contextmanager
def keras_hub_loading(what: str, fix: str, version: object = NEWEST_KERAS_HUB) -> Iterator[None]:
    """Turns a failure in KerasHub into an error of ours. `version` of KerasHub saved the files."""
    try:
        yield
    except Exception as error:
        if isinstance(error, NoConverterError):
            cause = error.reason
        elif isinstance(error, TfexportError):
            raise
        elif isinstance(error, KeyError):
            cause = f"it needs the setting {error}."
        else:
            # A broken or foreign folder fails inside KerasHub with any type of exception.
            cause = brief(error)
        raise UnsupportedError(
            f"KerasHub cannot load {what}: {cause}", f"{fix}{upgrade_advice(version)}"
        ) from error


def saved_layer(folder: Path) -> Any:
    """Loads what a preprocessor's or tokenizer's own `save_to_preset` wrote, with no backbone."""
    screen_preset(folder)
    config = read_json(folder / "preprocessor.json") or read_json(folder / "tokenizer.json")
    with keras_hub_loading(f"the tokenizer of {folder}", "Check that the folder is whole."):
        layer = keras.saving.deserialize_keras_object(config, safe_mode=True)
        layer.load_preset_assets(str(folder))
    return layer


@dataclass(frozen=True, kw_only=True, eq=False)
class PresetSource(Source):
    """This is a folder that KerasHub's `save_to_preset` wrote, or a hub's copy of one."""

    location: Location

    @classmethod
    def from_location(cls, requested: str, location: Location) -> Self:
        screen_preset(location.path)
        origin = SourceInfo(requested, location.used, location.revision)
        source = cls(name=location.name, origin=origin, location=location)
        # A user may have trained any other preset, on the ids that `fit()` gives.
        return source if location.is_published_preset else source.with_training_match()

    @property
    def _preset(self) -> str:
        """Returns what `from_preset` takes."""
        return self.location.handle or str(self.location.path)

    def _loading(self, part: str, fix: str) -> AbstractContextManager[None]:
        metadata = read_json(self.location.path / "metadata.json")
        saved_with = metadata.get("keras_hub_version", NEWEST_KERAS_HUB)
        return keras_hub_loading(f"the {part} of {self.location.used}", fix, saved_with)

    @cached_property
    def _bare_tokenizer(self) -> Any:
        config = read_json(self.location.path / "config.json").get("config", {})
        if "image_shape" in config and not (self.location.path / "tokenizer.json").is_file():
            raise image_model_error(self.location.used)
        with self._loading("tokenizer", "Check that the folder is whole."):
            return keras_hub.tokenizers.Tokenizer.from_preset(self._preset)

    @property
    def keras_tokenizer(self) -> Any:
        layer = self.keras_preprocessor
        return layer.tokenizer if layer else self._bare_tokenizer

    @cached_property
    def keras_preprocessor(self) -> Any | None:
        tokenizer = self._bare_tokenizer
        if not (cls := preprocessor_class(tokenizer)):
            return None
        # With no such file, `from_preset` would ask for an image converter, which text can lack.
        is_saved = (self.location.path / "preprocessor.json").is_file()
        with self._loading("preprocessor", "If it is a custom class, export it from Python."):
            if is_saved and cls.backbone_cls is tokenizer.backbone_cls:
                return cls.from_preset(self._preset)
            return cls(tokenizer)

    def _saved_class(self, file: str) -> Any | None:
        """Returns the registered class that the config `file` names, if there is one."""
        config = read_json(self.location.path / file)
        return keras.saving.get_registered_object(config["registered_name"]) if config else None

    def _read_model(self, tokenizer: LoadedTokenizer, options: ExportOptions) -> LoadedModel:
        graph, backbone_only = options.graph, options.backbone_only
        with self._loading("model", "Use --tokenizer-only to export the tokenizer alone."):
            task = self._saved_class("task.json")
            drops_head = backbone_only and task and not issubclass(task, models.CausalLM)
            model = self._load(None if drops_head else task, graph)
        loaded = read_keras_model(model, graph, self.keras_preprocessor)
        return replace(loaded, left_out=[task.__name__]) if task and drops_head else loaded

    def user_task(self) -> Any | None:
        """Loads the saved task, if it is of a class that the calling program has registered."""
        with self._loading("model", "Use --tokenizer-only to export the tokenizer alone."):
            task = self._saved_class("task.json")
            return self._load_task(task) if task and not tasks.is_stock(task) else None

    def _load_task(self, task: Any) -> Any:
        self.location.fetch_weights()
        return task.from_preset(self._preset, dtype="float32")

    def _load(self, task: Any | None, graph: Graph) -> Any:
        """Returns an instance of the class `task`, or the backbone where that says it all."""
        backbone = self._saved_class("config.json")
        for cls in filter(None, (task, backbone)):
            tasks.require_text_model(cls)
        is_traced = graph == "traced"
        try:
            for_keras_class(backbone or object)
        except UnknownFamilyError as error:
            # With `--graph tuned`, this refuses the model before its weights are fetched.
            reason_to_trace(error, graph)
            is_traced = True
        self.location.fetch_weights()
        needs_weights = task and tasks.derives_from(task, "TextClassifier", "MaskedLM")
        if task and needs_weights and not (self.location.path / "task.weights.h5").is_file():
            raise UnservableHeadError(
                task.__name__,
                "the preset has no task.weights.h5, so it would be random. Save the trained task "
                "with `save_to_preset`",
            )
        if task and (
            needs_weights
            or tasks.has_head(task)
            or (issubclass(task, models.CausalLM) and is_traced)
        ):
            return self._load_task(task)
        return models.Backbone.from_preset(self._preset, dtype="float32")
