"""From what the user gave to a `Source`."""

import os
from pathlib import Path
from typing import Any

import keras

from tfexport.errors import InputError, brief
from tfexport.options import Hub
from tfexport.progress import log, step
from tfexport.sources.folder import FolderSource
from tfexport.sources.kerashub import tokenizers
from tfexport.sources.locate import locate
from tfexport.sources.screening import screen_keras_file
from tfexport.sources.source import ObjectSource, Source


def open_source(source: Any, hub: Hub = "auto", with_weights: bool = False) -> Source:
    tokenizers.require_tensorflow_backend()
    if not isinstance(source, str | os.PathLike):
        return ObjectSource(source)
    # A path object is always a path, even if it reads like a name.
    requested = source if isinstance(source, str) else str(Path(source).absolute())
    location = locate(requested, hub, with_weights)
    revision = f" (revision {location.revision[:12]})" if location.revision else ""
    log.info("Using %s%s", location.used, revision)
    if location.path.suffix == ".keras" and location.path.is_file():
        return ObjectSource(_load_keras_file(location.path), location.name, requested)
    return FolderSource(requested, location)


def _load_keras_file(path: Path) -> Any:
    step(f"Loading {path.name}")
    screen_keras_file(path)
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:
        raise InputError(
            f"Keras cannot load {path}: {brief(error)} If it needs custom classes, load it in "
            "Python and pass the model to tfexport.export()."
        ) from error
