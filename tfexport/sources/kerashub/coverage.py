"""Which KerasHub tasks and backbones export, and the preprocessor that goes with a tokenizer."""

import inspect
from typing import Any

import keras_hub

from tfexport.errors import UnsupportedError
from tfexport.sources.kerashub import decoders, encoders

models = keras_hub.models


def has_head(task: type) -> bool:
    # Older versions of KerasHub have no `TextEmbedder`.
    return any(cls.__name__ in ("TextClassifier", "TextEmbedder") for cls in task.__mro__)


def require_covered_task(task: type) -> None:
    if not (issubclass(task, models.CausalLM | models.MaskedLM) or has_head(task)):
        raise UnsupportedError(
            "tfexport serves causal language models, encoders and classifiers, and this is a "
            f"{task.__name__}. Use --tokenizer-only to export the tokenizer alone."
        )


def require_covered(backbone: type) -> None:
    if backbone.__name__ != "CLIPBackbone" and not encoders.reader_for(backbone):
        decoders.reader_for(backbone)


def text_model(backbone: Any) -> Any:
    require_covered(type(backbone))
    return decoders.in_float32(getattr(backbone, "text_encoder", backbone))


def preprocessor_class(tokenizer: Any) -> Any | None:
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
