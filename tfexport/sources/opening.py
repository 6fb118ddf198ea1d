"""Turns the name, path or object that the user gave into a `Source`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras

from tfexport.errors import InputError, brief
from tfexport.files import user_path
from tfexport.format.options import Hub
from tfexport.models.kerashub import tokenizers
from tfexport.models.kerashub.versions import upgrade_advice
from tfexport.progress import step
from tfexport.sources.exported import ExportSource, is_export
from tfexport.sources.hf import live
from tfexport.sources.hf.source import HFSource
from tfexport.sources.keras.objects import object_source
from tfexport.sources.keras.preset import PresetSource, saved_layer
from tfexport.sources.keras.screening import screen_keras_file
from tfexport.sources.locate import Location, locate
from tfexport.sources.source import Source


def open_source(
    source: Any,
    hub: Hub = "auto",
    with_weights: bool = False,
    revision: str | None = None,
    preprocessor: Any = None,
    ignore_remote_code: bool = False,
    chat_template: str | None = None,
) -> Source:
    """Opens a name, a path or a live object. The arguments are those of `tfexport.export`.

    `with_weights` says that the model will be read too. `chat_template` is Jinja text.
    """
    tokenizers.require_tensorflow_backend()
    if live.is_hugging_face_object(source) and not revision:
        return replace(live.live_source(source, preprocessor), chat_template=chat_template)
    if live.is_hugging_face_object(preprocessor):
        preprocessor = live.live_source(preprocessor, None)
    elif isinstance(preprocessor, str | os.PathLike):
        if is_export(user_path(preprocessor)):
            preprocessor = ExportSource.from_path(os.fspath(preprocessor))
        else:
            preprocessor = open_source(preprocessor, hub, ignore_remote_code=ignore_remote_code)
    if isinstance(source, str | os.PathLike):
        # A path object is always a path, even if it reads like a name.
        requested = source if isinstance(source, str) else str(Path(source).absolute())
        location = locate(requested, hub, with_weights, revision)
        location.announce()
        opened = open_location(requested, location, with_weights, preprocessor, ignore_remote_code)
    elif revision:
        raise InputError(
            "revision is for a Hugging Face name, and this is an object. Leave it out."
        )
    else:
        opened = object_source(source, preprocessor)
    return replace(opened, chat_template=chat_template)


def open_location(
    requested: str,
    location: Location,
    with_weights: bool = False,
    preprocessor: Any = None,
    ignore_remote_code: bool = False,
) -> Source:
    """Opens the files that `locate` found for the name `requested`."""
    tokenizers.require_tensorflow_backend()
    if location.is_keras_file:
        keras_object = _load_keras_file(location.path)
    elif preprocessor is not None:
        raise InputError(
            f"--preprocessor goes with a .keras file or a model in memory, and {requested} brings "
            "its own tokenizer. Leave it out."
        )
    elif location.is_hugging_face:
        return HFSource.from_location(requested, location, ignore_remote_code)
    elif not location.is_preset:
        keras_object = saved_layer(location.path)
    else:
        preset = PresetSource.from_location(requested, location)
        keras_object = preset.user_task() if with_weights else None
        if not keras_object:
            return preset
    source = object_source(keras_object, preprocessor, location.name)
    return replace(source, origin=replace(source.origin, requested=requested, used=requested))


def _load_keras_file(path: Path) -> Any:
    step(f"Loading {path.name}")
    screen_keras_file(path)
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:
        raise InputError(
            f"Keras cannot load {path}: {brief(error)} If it needs custom classes, load it in "
            f"Python and pass the model to tfexport.export().{upgrade_advice()}"
        ) from error
