"""Wraps a user's own Keras model as a function from named tensors to named tensors."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import keras
import keras_hub
import tensorflow as tf

from tfexport.errors import InputError, UnsupportedError
from tfexport.format.signature_record import Input
from tfexport.models.kerashub.tasks import is_stock
from tfexport.models.traced.stock_ops import ignoring_keras_warnings

# Turns a batch of texts into what the model takes: one tensor, or a dict of features.
Preprocess = Callable[[tf.Tensor], Any]
TEXT = Input("string")
# A fix that error messages offer.
WRAP = "build a keras.Model that takes strings and calls the preprocessor itself"

_TEXT_LAYERS = (keras_hub.tokenizers.Tokenizer, keras.layers.TextVectorization)
# Transformers' names for a preprocessor's features, and KerasHub's.
_ALIASES = {
    "input_ids": "token_ids",
    "attention_mask": "padding_mask",
    "token_type_ids": "segment_ids",
}
# Splits an input's name, such as `query_token_ids`, into the name of a text and a feature.
_FEATURE = re.compile(f"(.*?)_?({'|'.join([*_ALIASES, *_ALIASES.values()])})")
# Both of TF-Serving's protocols carry these dtypes, and int32 and float32, which all others become.
_KEPT_DTYPES = ("string", "bool", "float64", "int64")


def text_layers(layer: Any) -> list[Any]:
    """Returns the tokenizers and `TextVectorization`s that `layer` holds, at any depth."""
    return [inner for inner in layer._flatten_layers() if isinstance(inner, _TEXT_LAYERS)]


def is_functional(model: Any) -> bool:
    """Tells whether the model declares its inputs, and has no `call` of its own before them."""
    owner = next(cls for cls in type(model).__mro__ if "call" in vars(cls))
    return bool(getattr(model, "inputs", None)) and (
        is_stock(owner) or isinstance(model, keras_hub.models.Task)
    )


def feature_name(name: str) -> str | None:
    """Returns which of a preprocessor's features an input of this name takes, if any."""
    match = _FEATURE.fullmatch(name)
    return _ALIASES.get(match[2], match[2]) if match else None


def served_dtype(dtype: Any) -> str:
    """Returns the dtype in which a value of `dtype` is sent to TF-Serving or from it."""
    dtype = tf.as_dtype(dtype)
    if dtype.name in _KEPT_DTYPES:
        return dtype.name
    return "int32" if dtype.is_integer else "float32"


class UserModel:
    """Feeds a Keras model from the inputs of the `predict` signature, and names its outputs."""

    def __init__(self, model: Any, specs: Any, takes_strings: bool) -> None:
        """`specs` is a structure of `keras.KerasTensor`s, or None for one input of any form."""
        self.model = model
        self._specs = specs
        self.takes_strings = takes_strings
        # For each of the model's inputs: the name that feeds it, and the feature, if it is one.
        self._feeds: list[tuple[str, str | None]] = []
        # The inputs of `predict`, with `text` first.
        self.inputs = {"text": TEXT}
        # The one width that the model takes, if it has one.
        self.width: int | None = None
        if specs is not None:
            self._read_inputs()

    def _read_inputs(self) -> None:
        """Works out the inputs of `predict`, and which of them feeds each input of the model."""
        paths, specs = zip(*keras.tree.flatten_with_path(self._specs), strict=True)
        names = [
            _path_name(path) or _path_name([spec.name])
            for path, spec in zip(paths, specs, strict=True)
        ]
        matches = [None if self.takes_strings else _FEATURE.fullmatch(name) for name in names]
        # `texts` has the index of each input that a text feeds, and the name of that text.
        if self.takes_strings:
            texts = {i: names[i] for i, spec in enumerate(specs) if spec.dtype == "string"}
        else:
            texts = {i: match[1] or "text" for i, match in enumerate(matches) if match}
            texts = texts or {_token_ids_index(self.model, names, specs): "text"}
        if not texts:
            raise InputError(f"This {type(self.model).__name__} has no input for strings.")
        # Keras flattens a dict by its sorted keys, and a user thinks in the declared order.
        declared = [id(spec) for _, spec in _leaves(self._specs)]
        # The main text is the one named `text`, or else the first that is declared.
        main_index = min(texts, key=lambda i: (texts[i] != "text", declared.index(id(specs[i]))))
        main_text = texts[main_index]
        for index, (name, spec, match) in enumerate(zip(names, specs, matches, strict=True)):
            feature = None
            if index in texts:
                name = "text" if texts[index] == main_text else texts[index]
                served_input = TEXT
                if not self.takes_strings:
                    feature = feature_name(match[0]) if match else "token_ids"
                    self.width = self.width or spec.shape[-1]
            elif None in spec.shape[1:] or name in self.inputs:
                raise UnsupportedError(
                    f"The model's input {name!r} has the shape {spec.shape}.",
                    "Beside its texts, predict takes inputs of a fixed shape, each with a name of "
                    "its own, so give it those in keras.Input.",
                )
            else:
                shape = () if spec.shape[1:] == (1,) else spec.shape[1:]
                served_input = Input(served_dtype(spec.dtype), 1 + len(shape), shape)
            self.inputs[name] = served_input
            self._feeds.append((name, feature))

    def __call__(
        self, tensors: Mapping[str, tf.Tensor], preprocess: Preprocess | None
    ) -> dict[str, tf.Tensor]:
        """Calls the model in inference mode, and returns its outputs by name.

        `tensors` has each of `inputs` as `[rows, ...]`, where a text is `[rows]`.
        """
        if self._specs is None:
            model_inputs = preprocess(tensors["text"]) if preprocess else tensors["text"]
        else:
            text_names = dict.fromkeys(name for name, feature in self._feeds if feature)
            features = {name: preprocess(tensors[name]) for name in text_names if preprocess}
            specs = keras.tree.flatten(self._specs)
            flat_inputs = []
            for (name, feature), spec in zip(self._feeds, specs, strict=True):
                value = _feature(features[name], feature) if feature else tensors[name]
                flat_inputs.append(_fitted(value, spec))
            model_inputs = keras.tree.pack_sequence_as(self._specs, flat_inputs)
        with ignoring_keras_warnings():
            return self._named_outputs(self.model(model_inputs, training=False))

    def _named_outputs(self, result: Any) -> dict[str, tf.Tensor]:
        """Flattens what the model returned into dense tensors by name, in the same shapes."""
        leaves = _leaves(result)
        names = [_path_name(path) for path, _ in leaves]
        declared = getattr(self.model, "output_names", None) or ()
        if isinstance(self.model, keras.Sequential):
            declared = [self.model.layers[-1].name]
        if len(declared) != len(leaves) or not is_functional(self.model):
            declared = (
                ["output"] if len(leaves) == 1 else [f"output_{i}" for i in range(len(leaves))]
            )
        names = [name or _path_name([other]) for name, other in zip(names, declared, strict=True)]
        outputs: dict[str, tf.Tensor] = {}
        for index, (name, (_, value)) in enumerate(zip(names, leaves, strict=True)):
            name = f"{name}_{index}" if names.count(name) > 1 else name
            if name in ("error", "truncated"):
                raise UnsupportedError(
                    f"predict has an output {name!r} of its own.", "Rename yours."
                )
            if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
                raise UnsupportedError(
                    f"The output {name!r} is ragged or sparse, and TF-Serving returns dense "
                    "tensors.",
                    "Pad it to a fixed width inside the model.",
                )
            value = tf.convert_to_tensor(value)
            outputs[name] = tf.cast(value, served_dtype(value.dtype))
        return outputs


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    """Returns the leaves of a structure in their declared order, each after its path of keys.

    A list of strings is one leaf, since that is how an eager KerasHub layer gives strings.
    """
    if isinstance(value, Mapping):
        return [leaf for key, item in value.items() for leaf in _leaves(item, (*path, key))]
    if isinstance(value, list | tuple) and not all(isinstance(item, str) for item in value):
        return [leaf for item in value for leaf in _leaves(item, path)]
    return [] if value is None else [(path, value)]


def _path_name(path: Any) -> str:
    """Joins the string keys of `path` into a name that a signature can have."""
    return re.sub(r"\W", "_", "_".join(key for key in path if isinstance(key, str)), flags=re.ASCII)


def _token_ids_index(model: Any, names: list[str], specs: Any) -> int:
    """Returns the index of the input that takes the text, in a model with no `token_ids`."""
    sequences = [i for i, spec in enumerate(specs) if len(spec.shape) == 2 and spec.shape[1] != 1]
    named_text = [i for i in sequences if names[i] == "text"]
    of_integers = [i for i in sequences if "int" in specs[i].dtype]
    candidates = named_text or of_integers or sequences
    if len(candidates) != 1:
        raise UnsupportedError(
            f"tfexport cannot tell which of this {type(model).__name__}'s inputs "
            f"({', '.join(names)}) takes the text.",
            f"Name it token_ids or text, or {WRAP}.",
        )
    return candidates[0]


def _feature(features: Any, name: str) -> tf.Tensor:
    """Returns one of a preprocessor's features, `[rows, tokens]`. A lone tensor is `token_ids`."""
    features = features if isinstance(features, Mapping) else {"token_ids": features}
    if name not in features:
        raise InputError(
            f"The model takes {name}, and its text comes as {', '.join(features)} alone. Give the "
            "preprocessor that the model was trained with."
        )
    return features[name]


def _fitted(value: tf.Tensor | tf.RaggedTensor, spec: Any) -> tf.Tensor | tf.RaggedTensor:
    """Casts `value` to the dtype of `spec`, and makes `[rows]` into `[rows, 1]` if needed."""
    if isinstance(value, tf.RaggedTensor):
        return value
    value = tf.cast(value, spec.dtype)
    return value[:, None] if value.shape.rank == 1 and len(spec.shape) == 2 else value
