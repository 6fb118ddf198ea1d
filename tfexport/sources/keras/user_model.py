"""Lists the ways in which a user's own model might take its inputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import keras_hub

from tfexport.errors import InputError
from tfexport.models.traced.user_model import UserModel, feature_name, is_functional, text_layers


@dataclass(frozen=True)
class LoadedUserModel:
    """This is a user's own Keras model, which the signature `predict` serves."""

    # The ways in which it might take its inputs. A subclass declares none, so these are tried in
    # turn.
    candidates: tuple[UserModel, ...]
    # The layer before a model that takes no strings. None if the source's template frames them.
    preprocessor: Any | None

    @property
    def model(self) -> Any:
        return self.candidates[0].model

    @property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.model.weights)


def read_user_model(
    model: Any, preprocessor: Any | None, has_no_tokenizer: bool
) -> LoadedUserModel:
    """Works out how `model` might take its inputs, and refuses one that has no weights yet."""
    # The layers that read text have no weights, so they need not have been built.
    weightless: set[int] = set()
    for layer in filter(_reads_text, model._flatten_layers()):
        weightless.update(map(id, layer._flatten_layers()))
    unbuilt = [x for x in model._flatten_layers(False) if not (x.built or id(x) in weightless)]
    if unbuilt and not model.built:
        raise InputError(
            f"This {type(model).__name__} has never been called, so its layer "
            f"{unbuilt[0].name!r} has no weights. Train it or load its weights first."
        )
    holds_tokenizer = bool(text_layers(model)) and not isinstance(model, keras_hub.models.Task)
    return LoadedUserModel(
        tuple(_candidates(model, holds_tokenizer or has_no_tokenizer)), preprocessor
    )


def _reads_text(layer: Any) -> bool:
    return isinstance(layer, keras_hub.models.Preprocessor) or layer in text_layers(layer)


def _candidates(model: Any, encodes_strings: bool) -> Iterator[UserModel]:
    """Yields the ways to feed `model`, the likeliest first.

    `encodes_strings` says that the model holds what turns its strings into numbers.
    """
    if not is_functional(model):
        yield from _subclass_candidates(model, encodes_strings)
        return
    is_sequential = isinstance(model, keras.Sequential)
    if is_sequential and encodes_strings:
        text = keras.KerasTensor(model.inputs[0].shape, "string", name="text")
        yield UserModel(model, text, True)
        return
    specs = model.inputs[0] if is_sequential else model.input
    flat_specs = keras.tree.flatten(specs)
    takes_features = any(feature_name(spec.name) for spec in flat_specs)
    has_strings = any(spec.dtype == "string" for spec in flat_specs)
    yield UserModel(model, specs, encodes_strings and has_strings and not takes_features)


def _subclass_candidates(model: Any, encodes_strings: bool) -> Iterator[UserModel]:
    """Yields the ways to feed a model that declares no inputs."""
    shapes = (model.get_build_config() or {}).get("input_shape")
    if not isinstance(shapes, dict) or all(map(feature_name, shapes)):
        # Its only input is the text, as strings or as what a preprocessor gives.
        if encodes_strings:
            yield UserModel(model, None, True)
        yield UserModel(model, None, False)
        return
    # Keras has kept the shapes of the first call, and not the types. Any input with one value a
    # row, `[rows]` or `[rows, 1]`, may be a string.
    takes_strings = encodes_strings and not any(map(feature_name, shapes))
    single_valued = [name for name, shape in shapes.items() if tuple(shape[1:]) in ((), (1,))]
    rank_one = [name for name in single_valued if len(shapes[name]) == 1]
    if takes_strings:
        guesses = [rank_one, *([name] for name in single_valued), single_valued]
        guesses = [names for names in guesses if names]
    else:
        guesses = [[], rank_one]
    for string_inputs in guesses:
        specs = {name: _spec(name, shape, name in string_inputs) for name, shape in shapes.items()}
        yield UserModel(model, specs, takes_strings)


def _spec(name: str, shape: tuple[int, ...], is_text: bool) -> Any:
    """Returns a `keras.KerasTensor` for the input `name`, with any number of rows."""
    if feature := feature_name(name):
        return keras.KerasTensor((None, None), "bool" if feature == "padding_mask" else "int32")
    return keras.KerasTensor((None, *shape[1:]), "string" if is_text else "float32")
