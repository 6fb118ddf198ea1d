"""What kind of task a KerasHub model is, and whether its user has changed what it computes."""

import inspect
from collections.abc import Iterator
from typing import Any

import keras_hub

from tfexport.errors import UnsupportedError
from tfexport.models.kerashub.copies import shallow_copy

_TEXT_KINDS = ("CausalLM", "MaskedLM", "TextClassifier", "TextEmbedder")
# These have a tokenizer, and give no answer without their other input.
_NEEDS_MORE = {
    "an image": ("BLIP2Backbone", "PaliGemmaBackbone", "PARSeqBackbone"),
    "sound": ("MoonshineBackbone", "WhisperBackbone"),
}
# What a subclass may define without changing an answer in inference.
_HARMLESS = (
    *("__", "get_", "from_", "save", "load", "summary", "compute_output"),
    *("compile", "compute_loss", "compute_metrics", "train_", "test_", "fit", "evaluate"),
)


def is_a_kind(cls: type, *names: str) -> bool:
    """By name, since older versions of KerasHub have no `TextEmbedder`."""
    return any(parent.__name__ in names and is_stock(parent) for parent in cls.__mro__)


def is_stock(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("keras", "keras_hub", "tensorflow", "builtins")


def has_head(task: type) -> bool:
    return is_a_kind(task, "TextClassifier", "TextEmbedder")


def takes_media(backbone: Any) -> bool:
    return any(getattr(backbone, f"{kind}_encoder", None) for kind in ("vision", "audio"))


def is_user_model(model: type) -> bool:
    """Whether only its user knows what the model's outputs mean."""
    if not issubclass(model, keras_hub.models.Task):
        return True
    is_derived = any(is_stock(cls) and getattr(cls, "backbone_cls", None) for cls in model.__mro__)
    return not (is_derived or is_a_kind(model, "CausalLM", "MaskedLM"))


def require_text_model(cls: type) -> None:
    """`cls` is a task or a backbone."""
    backbone = getattr(cls, "backbone_cls", None) or cls
    for what, names in _NEEDS_MORE.items():
        if is_a_kind(backbone, *names):
            raise UnsupportedError(
                f"{cls.__name__} needs {what}, and tfexport serves models that read text. Use "
                "--tokenizer-only to export the tokenizer alone."
            )
    if issubclass(cls, keras_hub.models.Task) and not is_a_kind(cls, *_TEXT_KINDS):
        raise UnsupportedError(
            "tfexport serves language models, encoders and classifiers, and this is a "
            f"{cls.__name__}. Use --tokenizer-only to export the tokenizer alone."
        )


def overrides(model: Any) -> Iterator[str]:
    """Each `Class.method` with which a user has replaced one of Keras's or KerasHub's."""
    preprocessor = getattr(model, "preprocessor", None)
    skipped = {id(layer) for layer in preprocessor._flatten_layers()} if preprocessor else ()
    for layer in (layer for layer in model._flatten_layers() if id(layer) not in skipped):
        stock = next(cls for cls in type(layer).__mro__ if is_stock(cls))
        own = [dict(vars(cls)) for cls in type(layer).__mro__ if not is_stock(cls)]
        own.append({"call": vars(layer).get("call")})
        for name, value in (item for members in own for item in members.items()):
            matters = name == "__call__" or not name.startswith(_HARMLESS)
            if matters and inspect.isroutine(value) and hasattr(stock, name):
                yield f"{type(layer).__name__}.{name}"


def default_task(backbone: Any) -> Any:
    """The task that needs no weights but the backbone's, or else the backbone itself."""
    kind = "TextEmbedder" if getattr(backbone, "is_embedding_model", False) else "CausalLM"
    known = [cls for cls in subclasses(getattr(keras_hub.models, kind)) if is_stock(cls)]
    for parent in type(backbone).__mro__:
        for cls in known:
            if cls.backbone_cls is parent and cls.preprocessor_cls:
                return cls(backbone, preprocessor=None)
    return backbone


def subclasses(cls: Any) -> list[Any]:
    return [found for sub in cls.__subclasses__() for found in (sub, *subclasses(sub))]


class _Asked(Exception):
    pass


def stop_ids(task: Any, preprocessor: Any) -> list[int]:
    """Where the task's own `generate` stops."""

    def step(_: Any, stop_token_ids: Any) -> None:
        raise _Asked(*stop_token_ids)

    try:
        copy = shallow_copy(task, _preprocessor=preprocessor, generate_function=step)
        copy.generate(["a"], max_length=8)
    except _Asked as asked:
        return [int(id_) for id_ in asked.args if id_ is not None]
    return []
