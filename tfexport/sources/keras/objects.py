"""Opens objects in memory as sources: layers that read text, and models that go with them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import keras
import keras_hub

from tfexport.errors import InputError
from tfexport.format.manifest_sections import SourceInfo
from tfexport.format.options import Match
from tfexport.models.kerashub import preprocessors, tasks, tokenizers
from tfexport.models.traced.user_model import feature_name, is_functional, text_layers
from tfexport.sources.source import Source
from tfexport.sources.tokenizer import NO_PIPELINE, LoadedTokenizer

models = keras_hub.models

# A batch of images is `[rows, height, width, channels]`.
_IMAGE_RANK = 4


@dataclass(frozen=True, kw_only=True, eq=False)
class LayerSource(Source):
    """This is a KerasHub preprocessor or tokenizer, a `TextVectorization`, or a layer with one."""

    tokenizer_layer: Any
    # The KerasHub preprocessor, if that is what was given.
    preprocessor_layer: Any | None

    @classmethod
    def from_layer(cls, layer: Any) -> Self:
        class_name = type(layer).__name__
        inner_layers = text_layers(layer) if isinstance(layer, keras.Layer) else []
        if not inner_layers:
            raise InputError(
                f"This {class_name} holds no KerasHub tokenizer. Give a tokenizer, a "
                "preprocessor, or a task with its `preprocessor` attached."
            )
        preprocessor = layer if isinstance(layer, models.Preprocessor) else None
        tokenizer = layer.tokenizer if preprocessor else inner_layers[0]
        match: Match = "preset"
        has_one_tokenization = isinstance(tokenizer, keras.layers.TextVectorization)
        if parts := vars(tokenizer).get("_parts"):
            # This is a layer from `exportable()`, which stands for its original in one match.
            tokenizer = parts.original
            preprocessor = None
            match = parts.match
            has_one_tokenization = True
        return cls(
            name=getattr(layer, "name", class_name),
            origin=SourceInfo(class_name, class_name),
            default_match=match,
            has_one_tokenization=has_one_tokenization,
            has_model=False,
            was_given_preprocessor=bool(preprocessor),
            tokenizer_layer=tokenizer,
            preprocessor_layer=preprocessor,
        )

    @property
    def keras_tokenizer(self) -> Any:
        return self.tokenizer_layer

    @cached_property
    def keras_preprocessor(self) -> Any | None:
        if not self.frames_text:
            return None
        if self.preprocessor_layer:
            return self.preprocessor_layer
        cls = preprocessors.preprocessor_class(self.tokenizer_layer)
        return cls(tokenizers.unpadded_copy(self.tokenizer_layer)) if cls else None

    def _read_tokenizer(self, match: Match, parse_special: bool) -> LoadedTokenizer:
        if not isinstance(self.tokenizer_layer, keras.layers.TextVectorization):
            return super()._read_tokenizer(match, parse_special)
        if match != "preset" or not parse_special:
            raise InputError(
                "A TextVectorization tokenizes in one way, and has no special tokens. Leave out "
                "--match and --special-tokens."
            )
        return self.tracked_tokenizer()


@dataclass(frozen=True, kw_only=True, eq=False)
class NoTokenizerSource(Source):
    """This is for a model that takes strings, and splits or looks them up in its own code."""

    has_one_tokenization: bool = True
    frames_text: bool = False

    @property
    def keras_tokenizer(self) -> None:
        return None

    @property
    def keras_preprocessor(self) -> None:
        return None

    def tracked_tokenizer(self) -> LoadedTokenizer:
        return LoadedTokenizer("keras-graph", NO_PIPELINE, True, lambda _: _no_ids)

    def _read_tokenizer(self, match: Match, parse_special: bool) -> LoadedTokenizer:
        if match != "preset" or not parse_special:
            raise InputError("This model has no tokenizer. Leave out --match and --special-tokens.")
        return self.tracked_tokenizer()


def _no_ids(texts: Sequence[str]) -> list[list[int]]:
    return [[] for _ in texts]


def object_source(keras_object: Any, preprocessor: Any, name: str | None = None) -> Source:
    """Opens a Keras model or layer.

    `preprocessor` is a layer, a `Source` that was opened by name, or None.
    """
    if not isinstance(keras_object, keras.Model):
        if preprocessor is not None:
            raise InputError(
                "preprocessor goes with a Keras model, and this is a "
                f"{type(keras_object).__name__}. Give the model as the source, or leave "
                "preprocessor out."
            )
        if isinstance(keras_object, keras.layers.TextVectorization):
            raise InputError(
                "A TextVectorization is exported with its model. Give the model as the source, and "
                "this layer as preprocessor."
            )
        return LayerSource.from_layer(keras_object)
    if isinstance(preprocessor, Source):
        return preprocessor.with_attached(keras_object, None, name)
    layer = getattr(keras_object, "preprocessor", None) if preprocessor is None else preprocessor
    return _tokenizer_source(keras_object, layer).with_attached(keras_object, layer, name)


def _may_take_strings(model: Any) -> bool:
    """Tells whether `model` may take strings. For a subclass, only a call can tell for sure."""
    if isinstance(model, models.Task | models.Backbone):
        return False
    if not is_functional(model):
        return True
    takes_ids = any(feature_name(spec.name) for spec in model.inputs)
    return not takes_ids and any(spec.dtype == "string" for spec in model.inputs)


def image_model_error(name: str) -> InputError:
    return InputError(
        f"{name} reads images, and has no tokenizer.",
        "tfexport exports only models that read text.",
    )


def _tokenizer_source(model: Any, layer: Any) -> Source:
    """Returns the source of the tokenizer in `layer`, or with no layer, in `model` itself."""
    if layer is None and not text_layers(model):
        if _may_take_strings(model):
            # It gets its name and origin from the model.
            return NoTokenizerSource(name="", origin=SourceInfo("", ""))
        inputs = getattr(model, "inputs", None)
        if inputs and all(len(spec.shape) == _IMAGE_RANK for spec in inputs):
            raise image_model_error(f"This {type(model).__name__}")
        raise InputError(
            f"This {type(model).__name__} holds no KerasHub tokenizer and no TextVectorization. "
            "Give what it was trained with as preprocessor=, or with --preprocessor."
        )
    if not tasks.is_user_model(type(model)):
        if isinstance(layer, models.MaskedLMPreprocessor):
            # This preprocessor masks tokens at random, so a plain one takes its place.
            cls = preprocessors.preprocessor_class(layer.tokenizer)
            layer = cls(layer.tokenizer, layer.sequence_length) if cls else layer.tokenizer
        return LayerSource.from_layer(layer)
    holder = model if layer is None else layer
    layers = holder._flatten_layers() if isinstance(holder, keras.Layer) else ()
    stock = [x for x in layers if isinstance(x, models.Preprocessor) and tasks.is_stock(type(x))]
    source = LayerSource.from_layer(stock[0] if stock else holder)
    # Any other framing than a preprocessor's happens in code that only `predict` runs.
    return replace(source, frames_text=source.was_given_preprocessor, was_given_preprocessor=False)
