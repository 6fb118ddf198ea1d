"""One interface over every kind of source. KerasHub objects load on first use."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import keras_hub

from tfexport.errors import InputError, TfexportError, UnsupportedError, brief
from tfexport.options import Hub, Match
from tfexport.progress import log, step
from tfexport.sources.files import read_json
from tfexport.sources.kerashub import decoders, encoders, tokenizers
from tfexport.sources.locate import Location, locate
from tfexport.sources.publisher import Publisher
from tfexport.sources.transformers_encoders import FAMILIES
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
        super().__init__(name or getattr(held, "name", kind), _origin(path or kind, path or kind))
        self._task = held if isinstance(held, models.Task) else None
        layer = held.preprocessor if self._task else held
        self._preprocessor = layer if isinstance(layer, models.Preprocessor) else None
        self._tokenizer = layer.tokenizer if self._preprocessor else layer
        if isinstance(held, models.MaskedLM) and self._preprocessor:
            # Its own preprocessor masks tokens at random.
            cls = _preprocessor_class(self._tokenizer)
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
        cls = _preprocessor_class(self._tokenizer)
        return cls(tokenizers.plain_twin(self._tokenizer)) if cls else None

    @property
    def has_model(self) -> bool:
        return self._task is not None

    def backbone(self) -> Any:
        assert self._task is not None
        _require_covered_task(type(self._task))
        return _text_model(self._task.backbone)

    def task(self) -> Any | None:
        if not (self._task and _has_head(type(self._task))):
            return None
        _require_covered(type(self._task.backbone))
        return encoders.task_in_float32(self._task)


class FolderSource(Source):
    """A KerasHub preset folder, a Transformers or Diffusers folder, or a `tokenizer.json`."""

    def __init__(self, requested: str, location: Location) -> None:
        super().__init__(location.name, _origin(requested, location.used, location.revision))
        self._path = location.path
        self._preset = location.handle or str(location.path)
        self._config = read_json(self._path / "config.json")
        is_keras = "registered_name" in self._config
        self.may_be_tuned = is_keras and not location.is_builtin_preset
        if not is_keras:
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
            cls = _preprocessor_class(self._bare_tokenizer)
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
                _require_covered_task(self._task_class)
            if self.preprocessor and self.preprocessor.backbone_cls:
                _require_covered(self.preprocessor.backbone_cls)
            backbone = models.Backbone.from_preset(self._preset, **arguments)
        return _text_model(backbone)

    @property
    def _task_class(self) -> Any | None:
        task = read_json(self._path / "task.json")
        return keras.saving.get_registered_object(task["registered_name"]) if task else None

    def task(self) -> Any | None:
        with self._loading("model", "Use --tokenizer-only to export the tokenizer alone."):
            if not ((cls := self._task_class) and _has_head(cls)):
                return None
            _require_covered(cls.backbone_cls)
            has_weights = (self._path / "task.weights.h5").is_file()
            self.lacks_head = issubclass(cls, models.TextClassifier) and not has_weights
            if self.lacks_head:
                return None
            return encoders.task_in_float32(cls.from_preset(self._preset, dtype="float32"))


def open_source(source: Any, hub: Hub = "auto", with_weights: bool = False) -> Source:
    tokenizers.require_tensorflow_backend()
    if not isinstance(source, str | os.PathLike):
        return ObjectSource(source)
    # A path object is always a path, even if it reads like a name.
    requested = source if isinstance(source, str) else str(Path(source).absolute())
    location = locate(requested, hub, with_weights)
    revision = f" (revision {location.revision[:12]})" if location.revision else ""
    log.info("Using %s%s", location.used, revision)
    if location.path.suffix == ".keras" and location.path.is_file():
        return ObjectSource(_load_keras_file(location.path), location.name, requested)
    return FolderSource(requested, location)


def _load_keras_file(path: Path) -> Any:
    step(f"Loading {path.name}")
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:
        raise InputError(
            f"Keras cannot load {path}: {brief(error)} If it needs custom classes, load it in "
            "Python and pass the model to tfexport.export()."
        ) from error


def _origin(requested: str, used: str, revision: str | None = None) -> dict[str, Any]:
    return {"requested": requested, "used": used, "revision": revision}


def _has_head(task: type) -> bool:
    # Older versions of KerasHub have no `TextEmbedder`.
    return any(cls.__name__ in ("TextClassifier", "TextEmbedder") for cls in task.__mro__)


def _require_covered_task(task: type) -> None:
    if not (issubclass(task, models.CausalLM | models.MaskedLM) or _has_head(task)):
        raise UnsupportedError(
            "tfexport serves causal language models, encoders and classifiers, and this is a "
            f"{task.__name__}. Use --tokenizer-only to export the tokenizer alone."
        )


def _require_covered(backbone: type) -> None:
    if backbone.__name__ != "CLIPBackbone" and not encoders.reader_for(backbone):
        decoders.reader_for(backbone)


def _text_model(backbone: Any) -> Any:
    _require_covered(type(backbone))
    return decoders.in_float32(getattr(backbone, "text_encoder", backbone))


def _preprocessor_class(tokenizer: Any) -> Any | None:
    kinds = ("CausalLM", "TextClassifier", "Seq2SeqLM")
    known = [cls for kind in kinds for cls in _subclasses(getattr(models, f"{kind}Preprocessor"))]
    known = [cls for cls in known if "audio_converter" not in _required_arguments(cls)]
    # Some preprocessors name a base class as theirs, which says nothing about its other users.
    owners = [cls for cls in type(tokenizer).__mro__ if getattr(cls, "backbone_cls", None)]
    found = [cls for owner in owners for cls in known if cls.tokenizer_cls is owner]
    if tokenizer.backbone_cls:
        same_model = (cls for cls in known if cls.backbone_cls is tokenizer.backbone_cls)
        found += [cls for cls in same_model if cls.tokenizer_cls.backbone_cls]
    if hasattr(tokenizer, "cls_token_id"):
        found.append(models.TextClassifierPreprocessor)
    return found[0] if found else None


def _required_arguments(cls: Any) -> list[str]:
    parameters = inspect.signature(cls.__init__).parameters.values()
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]


def _subclasses(cls: Any) -> list[Any]:
    return [found for sub in cls.__subclasses__() for found in (sub, *_subclasses(sub))]
