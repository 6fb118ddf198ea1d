"""Sources that are objects in memory: layers that read text, and models that go with them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import keras
import keras_hub

from tfexport.errors import InputError
from tfexport.format.options import Match
from tfexport.models.kerashub import preprocessors, tasks, tokenizers
from tfexport.models.traced.user_model import feature_name, is_functional, text_layers
from tfexport.sources.source import Source
from tfexport.sources.tokenizer import NO_PIPELINE, LoadedTokenizer

models = keras_hub.models


class LayerSource(Source):
    """A KerasHub preprocessor or tokenizer, a `TextVectorization`, or a layer that holds one."""

    def __init__(self, layer: Any) -> None:
        kind = type(layer).__name__
        super().__init__(getattr(layer, "name", kind), kind, kind)
        if not (found := text_layers(layer) if isinstance(layer, keras.Layer) else []):
            raise InputError(
                f"This {kind} holds no KerasHub tokenizer. Give a tokenizer, a preprocessor, or "
                "a task with its `preprocessor` attached."
            )
        self._preprocessor = layer if isinstance(layer, models.Preprocessor) else None
        self._tokenizer = layer.tokenizer if self._preprocessor else found[0]
        self.has_model, self.was_given_preprocessor = False, bool(self._preprocessor)
        self.has_one_tokenization = isinstance(self._tokenizer, keras.layers.TextVectorization)
        if stand_in := vars(self._tokenizer).get("_parts"):
            # The layer of `exportable()`.
            self._tokenizer, self.default_match = stand_in.original, stand_in.match
            self._preprocessor, self.was_given_preprocessor = None, False
            self.has_one_tokenization = True

    @property
    def keras_tokenizer(self) -> Any:
        return self._tokenizer

    @cached_property
    def keras_preprocessor(self) -> Any | None:
        if not self.frames_text:
            return None
        if self._preprocessor:
            return self._preprocessor
        cls = preprocessors.preprocessor_class(self._tokenizer)
        return cls(tokenizers.plain_twin(self._tokenizer)) if cls else None

    def _read_tokenizer(self, match: Match, parse_special: bool) -> LoadedTokenizer:
        if not isinstance(self._tokenizer, keras.layers.TextVectorization):
            return super()._read_tokenizer(match, parse_special)
        if match != "preset" or not parse_special:
            raise InputError(
                "A TextVectorization tokenizes in one way, and has no special tokens. Leave out "
                "--match and --special-tokens."
            )
        return self.tracked_tokenizer()


class NoTokenizerSource(Source):
    """This is for a model that takes strings, and splits or looks them up in its own code."""

    def __init__(self) -> None:
        super().__init__("", "", "")
        self.has_one_tokenization, self.frames_text = True, False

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


def object_source(held: Any, preprocessor: Any, name: str | None = None) -> Source:
    """`preprocessor` is a layer, a `Source` that was opened by name, or None."""
    if not isinstance(held, keras.Model):
        if preprocessor is not None:
            raise InputError(
                f"preprocessor goes with a Keras model, and this is a {type(held).__name__}. Give "
                "the model as the source, or leave preprocessor out."
            )
        if isinstance(held, keras.layers.TextVectorization):
            raise InputError(
                "A TextVectorization is exported with its model. Give the model as the source, and "
                "this layer as preprocessor."
            )
        return LayerSource(held)
    layer = getattr(held, "preprocessor", None) if preprocessor is None else preprocessor
    if isinstance(layer, Source):
        source, layer = layer, None
    else:
        source = _text_source(held, layer)
    source.attach(held, layer, name)
    return source


def _may_take_strings(model: Any) -> bool:
    """A subclass declares no inputs, so only a call can tell."""
    if isinstance(model, models.Task | models.Backbone):
        return False
    if not is_functional(model):
        return True
    takes_ids = any(feature_name(spec.name) for spec in model.inputs)
    return not takes_ids and any(spec.dtype == "string" for spec in model.inputs)


def _text_source(model: Any, layer: Any) -> Source:
    if layer is None and not text_layers(model):
        if _may_take_strings(model):
            return NoTokenizerSource()
        raise InputError(
            f"This {type(model).__name__} holds no KerasHub tokenizer and no TextVectorization. "
            "Give what it was trained with as preprocessor=, or with --preprocessor."
        )
    if not tasks.is_user_model(type(model)):
        if isinstance(layer, models.MaskedLMPreprocessor):
            # It masks tokens at random.
            cls = preprocessors.preprocessor_class(layer.tokenizer)
            layer = cls(layer.tokenizer, layer.sequence_length) if cls else layer.tokenizer
        return LayerSource(layer)
    holder = model if layer is None else layer
    held = holder._flatten_layers() if isinstance(holder, keras.Layer) else ()
    stock = [x for x in held if isinstance(x, models.Preprocessor) and tasks.is_stock(type(x))]
    source = LayerSource(stock[0] if stock else holder)
    # Any other framing happens in code that only `predict` runs.
    source.frames_text, source.was_given_preprocessor = source.was_given_preprocessor, False
    return source
