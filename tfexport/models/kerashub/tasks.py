"""Tells what kind of task a KerasHub model is, and whether its user has changed its maths."""

import inspect
from collections.abc import Iterator
from typing import Any

import keras_hub

from tfexport.errors import UnsupportedError
from tfexport.models.kerashub.copies import shallow_copy

# These are the base classes of the tasks that tfexport serves.
_TEXT_TASKS = ("CausalLM", "MaskedLM", "TextClassifier", "TextEmbedder")
# These backbones have a tokenizer, but give no answer without the input that their key names.
_BACKBONES_BY_REQUIRED_INPUT = {
    "an image": ("BLIP2Backbone", "PaliGemmaBackbone", "PARSeqBackbone"),
    "sound": ("MoonshineBackbone", "WhisperBackbone"),
}
# A subclass may override a method whose name starts so, without changing an answer in inference.
_HARMLESS_METHOD_PREFIXES = (
    "__",
    "get_",
    "from_",
    "save",
    "load",
    "summary",
    "compute_output",
    "compile",
    "compute_loss",
    "compute_metrics",
    "train_",
    "test_",
    "fit",
    "evaluate",
)
# `generate` is called with this `max_length` to learn where it stops.
_PROBE_LENGTH = 8


def derives_from(cls: type, *names: str) -> bool:
    """Tells whether `cls` is, or derives from, a stock class with one of these names.

    It goes by name, since older versions of KerasHub have no `TextEmbedder`.
    """
    return any(parent.__name__ in names and is_stock(parent) for parent in cls.__mro__)


def is_stock(cls: type) -> bool:
    """Tells whether a class comes with Keras, KerasHub, TensorFlow or Python, and is no user's."""
    return cls.__module__.partition(".")[0] in ("keras", "keras_hub", "tensorflow", "builtins")


def has_head(task: type) -> bool:
    """Tells whether a task class has a head that classifies or embeds a whole text."""
    return derives_from(task, "TextClassifier", "TextEmbedder")


def takes_media(backbone: Any) -> bool:
    """Tells whether a backbone has an encoder for images or audio."""
    return any(getattr(backbone, name, None) for name in ("vision_encoder", "audio_encoder"))


def is_user_model(model: type) -> bool:
    """Tells whether only its user knows what the outputs of a model class mean."""
    if not issubclass(model, keras_hub.models.Task):
        return True
    # A task of a stock model, such as `BertTextClassifier`, names its backbone.
    is_derived = any(is_stock(cls) and getattr(cls, "backbone_cls", None) for cls in model.__mro__)
    return not (is_derived or derives_from(model, "CausalLM", "MaskedLM"))


def require_text_model(cls: type) -> None:
    """Refuses a task or backbone class that needs more than text, or is no task that is served."""
    backbone = getattr(cls, "backbone_cls", None) or cls
    for required_input, names in _BACKBONES_BY_REQUIRED_INPUT.items():
        if derives_from(backbone, *names):
            raise UnsupportedError(
                f"{cls.__name__} needs {required_input}, and tfexport serves models that read "
                "text.",
                "Use --tokenizer-only to export the tokenizer alone.",
            )
    if issubclass(cls, keras_hub.models.Task) and not derives_from(cls, *_TEXT_TASKS):
        raise UnsupportedError(
            "tfexport serves language models, encoders and classifiers, and this is a "
            f"{cls.__name__}.",
            "Use --tokenizer-only to export the tokenizer alone.",
        )


def overrides(model: Any) -> Iterator[str]:
    """Yields each `Class.method` with which a user has replaced one of Keras's or KerasHub's.

    It leaves out the preprocessor, and methods that change no answer in inference.
    """
    preprocessor = getattr(model, "preprocessor", None)
    preprocessor_layers = preprocessor._flatten_layers() if preprocessor else []
    skipped_ids = {id(layer) for layer in preprocessor_layers}
    for layer in model._flatten_layers():
        if id(layer) not in skipped_ids:
            yield from _layer_overrides(layer)


def _layer_overrides(layer: Any) -> Iterator[str]:
    stock_class = next(cls for cls in type(layer).__mro__ if is_stock(cls))
    members: list[tuple[str, Any]] = []
    for cls in type(layer).__mro__:
        if not is_stock(cls):
            members.extend(vars(cls).items())
    # A user may also set `call` on the layer itself.
    members.append(("call", vars(layer).get("call")))
    for name, value in members:
        matters = name == "__call__" or not name.startswith(_HARMLESS_METHOD_PREFIXES)
        if matters and inspect.isroutine(value) and hasattr(stock_class, name):
            yield f"{type(layer).__name__}.{name}"


def default_task(backbone: Any) -> Any:
    """Returns the task that needs no weights but the backbone's, or else the backbone itself."""
    base_name = "TextEmbedder" if getattr(backbone, "is_embedding_model", False) else "CausalLM"
    candidates = [cls for cls in subclasses(getattr(keras_hub.models, base_name)) if is_stock(cls)]
    for parent in type(backbone).__mro__:
        for cls in candidates:
            if cls.backbone_cls is parent and cls.preprocessor_cls:
                return cls(backbone, preprocessor=None)
    return backbone


def subclasses(cls: Any) -> list[Any]:
    """Returns all classes that derive from `cls`, each before its own subclasses."""
    descendants = []
    for child in cls.__subclasses__():
        descendants += [child, *subclasses(child)]
    return descendants


class _StopIdsCaptured(Exception):
    """This ends `generate` before the model runs. Its `args` are the stop ids."""


def stop_ids(task: Any, preprocessor: Any) -> list[int]:
    """Returns the ids at which the task's own `generate` stops, without running the model."""

    def capture(_: Any, stop_token_ids: Any) -> None:
        raise _StopIdsCaptured(*stop_token_ids)

    try:
        probe = shallow_copy(task, _preprocessor=preprocessor, generate_function=capture)
        probe.generate(["a"], max_length=_PROBE_LENGTH)
    except _StopIdsCaptured as captured:
        return [int(id_) for id_ in captured.args if id_ is not None]
    return []
