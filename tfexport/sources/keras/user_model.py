"""The ways in which a user's own model might take its inputs."""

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
    # A subclass declares no inputs, so these are tried in turn.
    readings: tuple[UserModel, ...]
    # The layer before a model that takes no strings. None if the source's template frames them.
    preprocessor: Any | None

    @property
    def model(self) -> Any:
        return self.readings[0].model

    @property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.model.weights)


def read_user_model(
    model: Any, preprocessor: Any | None, has_no_tokenizer: bool
) -> LoadedUserModel:
    reading = {
        id(x)
        for layer in model._flatten_layers()
        if _reads_text(layer)
        for x in layer._flatten_layers()
    }
    unbuilt = [x for x in model._flatten_layers(False) if not (x.built or id(x) in reading)]
    if unbuilt and not model.built:
        raise InputError(
            f"This {type(model).__name__} has never been called, so its layer "
            f"{unbuilt[0].name!r} has no weights. Train it or load its weights first."
        )
    holds_tokenizer = bool(text_layers(model)) and not isinstance(model, keras_hub.models.Task)
    return LoadedUserModel(
        tuple(_readings(model, holds_tokenizer or has_no_tokenizer)), preprocessor
    )


def _reads_text(layer: Any) -> bool:
    return isinstance(layer, keras_hub.models.Preprocessor) or layer in text_layers(layer)


def _readings(model: Any, holds: bool) -> Iterator[UserModel]:
    """`holds` says that the model holds what turns its strings into numbers."""
    is_sequential = isinstance(model, keras.Sequential)
    if is_functional(model) and not (is_sequential and holds):
        specs = model.inputs[0] if is_sequential else model.input
        flat = keras.tree.flatten(specs)
        is_fed = any(feature_name(spec.name) for spec in flat)
        yield UserModel(
            model, specs, holds and not is_fed and any(x.dtype == "string" for x in flat)
        )
        return
    if is_sequential and holds and is_functional(model):
        yield UserModel(
            model, keras.KerasTensor(model.inputs[0].shape, "string", name="text"), True
        )
        return
    shapes = (model.get_build_config() or {}).get("input_shape")
    if not (isinstance(shapes, dict) and not all(map(feature_name, shapes))):
        yield from (UserModel(model, None, strings) for strings in [True] * holds + [False])
        return
    # Keras has kept the shapes of the first call, and not the types.
    takes_strings = holds and not any(map(feature_name, shapes))
    single = [name for name, shape in shapes.items() if tuple(shape[1:]) in ((), (1,))]
    flat = [name for name in single if len(shapes[name]) == 1]
    choices = [flat, *([name] for name in single), single] if takes_strings else [[], flat]
    for texts in (choice for choice in choices if choice or not takes_strings):
        specs = {name: _spec(name, shape, name in texts) for name, shape in shapes.items()}
        yield UserModel(model, specs, takes_strings)


def _spec(name: str, shape: tuple[int, ...], is_text: bool) -> Any:
    if feature := feature_name(name):
        return keras.KerasTensor((None, None), "bool" if feature == "padding_mask" else "int32")
    return keras.KerasTensor((None, *shape[1:]), "string" if is_text else "float32")
