"""A user's own Keras model, as a function from named tensors to named tensors."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import keras
import keras_hub
import tensorflow as tf

from tfexport.errors import InputError, UnsupportedError
from tfexport.format.signatures import Input
from tfexport.models.kerashub.tasks import is_stock
from tfexport.models.traced.stock_ops import quietly

# Turns a batch of texts into what the model takes: one tensor, or a dict of features.
Preprocess = Callable[[tf.Tensor], Any]
TEXT = Input("string")
WRAP = "build a keras.Model that takes strings and calls the preprocessor itself"

_TEXT_LAYERS = (keras_hub.tokenizers.Tokenizer, keras.layers.TextVectorization)
_ALIASES = {"input_ids": "token_ids", "attention_mask": "padding_mask"}
_ALIASES["token_type_ids"] = "segment_ids"
_FEATURE = re.compile(f"(.*?)_?({'|'.join([*_ALIASES, *_ALIASES.values()])})")
# What both of TF-Serving's protocols carry. Narrower types are widened to these.
_CARRIED = ("string", "bool", "float64", "int64")


def text_layers(layer: Any) -> list[Any]:
    """The tokenizers and `TextVectorization`s that it holds, at any depth."""
    return [found for found in layer._flatten_layers() if isinstance(found, _TEXT_LAYERS)]


def is_functional(model: Any) -> bool:
    """Whether its inputs are declared, and its own `call` does not stand before them."""
    owner = next(cls for cls in type(model).__mro__ if "call" in vars(cls))
    return bool(getattr(model, "inputs", None)) and (
        is_stock(owner) or isinstance(model, keras_hub.models.Task)
    )


def feature_name(name: str) -> str | None:
    """Which of a preprocessor's features an input of this name takes."""
    match = _FEATURE.fullmatch(name)
    return match and _ALIASES.get(match[2], match[2])


def carried(dtype: Any) -> str:
    dtype = tf.as_dtype(dtype)
    return dtype.name if dtype.name in _CARRIED else "int32" if dtype.is_integer else "float32"


class UserModel:
    """`inputs` are those of `predict`, `text` first."""

    def __init__(self, model: Any, specs: Any, takes_strings: bool) -> None:
        """`specs` is a structure of `keras.KerasTensor`s, or None for one input of any form."""
        self.model, self._specs, self.takes_strings = model, specs, takes_strings
        # For each of the model's inputs: the name that feeds it, and the feature, if it is one.
        self._feeds: list[tuple[str, str | None]] = []
        self.inputs = {"text": TEXT}
        # The one width that the model takes, if it has one.
        self.width: int | None = None
        if specs is not None:
            self._read_inputs()

    def _read_inputs(self) -> None:
        paths, specs = zip(*keras.tree.flatten_with_path(self._specs), strict=True)
        names = [_name(path) or _name([spec.name]) for path, spec in zip(paths, specs, strict=True)]
        matches = [None if self.takes_strings else _FEATURE.fullmatch(name) for name in names]
        if self.takes_strings:
            texts = {i: names[i] for i, spec in enumerate(specs) if spec.dtype == "string"}
        else:
            texts = {i: match[1] or "text" for i, match in enumerate(matches) if match}
            texts = texts or {_lone_ids(self.model, names, specs): "text"}
        if not texts:
            raise InputError(f"This {type(self.model).__name__} has no input for strings.")
        # Keras flattens a dict by its sorted keys, and a user thinks in the declared order.
        declared = [id(spec) for _, spec in _leaves(self._specs)]
        first = texts[min(texts, key=lambda i: (texts[i] != "text", declared.index(id(specs[i]))))]
        for index, (name, spec, match) in enumerate(zip(names, specs, matches, strict=True)):
            feature = None
            if index in texts:
                name, given = "text" if texts[index] == first else texts[index], TEXT
                if not self.takes_strings:
                    feature = feature_name(match[0]) if match else "token_ids"
                    self.width = self.width or spec.shape[-1]
            elif None in spec.shape[1:] or name in self.inputs:
                raise UnsupportedError(
                    f"The model's input {name!r} has the shape {spec.shape}. Beside its texts, "
                    "predict takes inputs of a fixed shape, each with a name of its own, so give "
                    "it those in keras.Input."
                )
            else:
                shape = () if spec.shape[1:] == (1,) else spec.shape[1:]
                given = Input(carried(spec.dtype), 1 + len(shape), shape)
            self.inputs[name] = given
            self._feeds.append((name, feature))

    def __call__(self, tensors: Mapping[str, tf.Tensor], preprocess: Preprocess | None) -> Any:
        """The outputs by name, in inference mode."""
        if self._specs is None:
            given = preprocess(tensors["text"]) if preprocess else tensors["text"]
        else:
            read = dict.fromkeys(name for name, feature in self._feeds if feature)
            features = {name: preprocess(tensors[name]) for name in read if preprocess}
            flat = [
                _fitted(_feature(features[name], key) if key else tensors[name], spec)
                for (name, key), spec in zip(
                    self._feeds, keras.tree.flatten(self._specs), strict=True
                )
            ]
            given = keras.tree.pack_sequence_as(self._specs, flat)
        with quietly():
            return self._named(self.model(given, training=False))

    def _named(self, result: Any) -> dict[str, tf.Tensor]:
        leaves = _leaves(result)
        names = [_name(path) for path, _ in leaves]
        declared = getattr(self.model, "output_names", None) or ()
        if isinstance(self.model, keras.Sequential):
            declared = [self.model.layers[-1].name]
        if len(declared) != len(leaves) or not is_functional(self.model):
            declared = (
                ["output"] if len(leaves) == 1 else [f"output_{i}" for i in range(len(leaves))]
            )
        names = [name or _name([other]) for name, other in zip(names, declared, strict=True)]
        outputs: dict[str, tf.Tensor] = {}
        for index, (name, (_, value)) in enumerate(zip(names, leaves, strict=True)):
            name = f"{name}_{index}" if names.count(name) > 1 else name
            if name in ("error", "truncated"):
                raise UnsupportedError(f"predict has an output {name!r} of its own. Rename yours.")
            if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
                raise UnsupportedError(
                    f"The output {name!r} is ragged or sparse, and TF-Serving returns dense "
                    "tensors. Pad it to a fixed width inside the model."
                )
            value = tf.convert_to_tensor(value)
            outputs[name] = tf.cast(value, carried(value.dtype))
        return outputs


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    """Called eagerly, a KerasHub layer gives a tensor of strings as a list."""
    if isinstance(value, Mapping):
        return [leaf for key, item in value.items() for leaf in _leaves(item, (*path, key))]
    if isinstance(value, list | tuple) and not all(isinstance(item, str) for item in value):
        return [leaf for item in value for leaf in _leaves(item, path)]
    return [] if value is None else [(path, value)]


def _name(path: Any) -> str:
    return re.sub(r"\W", "_", "_".join(key for key in path if isinstance(key, str)), flags=re.ASCII)


def _lone_ids(model: Any, names: list[str], specs: Any) -> int:
    """Which input takes the text, in a model that names none `token_ids`."""
    found = [i for i, spec in enumerate(specs) if len(spec.shape) == 2 and spec.shape[1] != 1]
    whole = [i for i in found if "int" in specs[i].dtype]
    if len(found := [i for i in found if names[i] == "text"] or whole or found) != 1:
        raise UnsupportedError(
            f"tfexport cannot tell which of this {type(model).__name__}'s inputs "
            f"({', '.join(names)}) takes the text. Name it token_ids or text, or {WRAP}."
        )
    return found[0]


def _feature(features: Any, name: str) -> tf.Tensor:
    features = features if isinstance(features, Mapping) else {"token_ids": features}
    if name not in features:
        raise InputError(
            f"The model takes {name}, and its text comes as {', '.join(features)} alone. Give the "
            "preprocessor that the model was trained with."
        )
    return features[name]


def _fitted(value: Any, spec: Any) -> Any:
    if isinstance(value, tf.RaggedTensor):
        return value
    value = tf.cast(value, spec.dtype)
    return value[:, None] if value.shape.rank == 1 and len(spec.shape) == 2 else value
