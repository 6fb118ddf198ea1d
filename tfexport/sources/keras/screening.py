"""Refuses a Keras config that would run code as it loads.

Keras builds whatever a config names. Its safe mode has had gaps in versions that we admit, so
only Keras's own classes and activations pass here, and what the calling program has registered.
"""

import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import keras

from tfexport.errors import InputError, brief
from tfexport.files import read_json
from tfexport.sources.hubs import PRESET_CONFIGS

_KERAS_MODULE = re.compile(r"keras(_hub|_nlp)?(\.\w+)*")
# Keras saves plain values under these class names.
_VALUE = re.compile(r"__(tuple|keras_tensor|numpy|tensor|bytes|slice|ellipsis)__")
# These layers hold code, or load it from a file.
_HOLDS_CODE = ("Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
# A config may name the public functions of these modules.
_FUNCTION_MODULES = (keras.activations, keras.losses, keras.metrics)
# A message quotes at most this many characters of a name.
_MAX_QUOTED = 80


def screen_preset(folder: Path) -> None:
    """Refuses a KerasHub preset whose configs name anything that could run code."""
    for name in PRESET_CONFIGS:
        _screen(read_json(folder / name), folder / name)


def screen_keras_file(path: Path) -> None:
    """Refuses a `.keras` file whose config or weights could run code."""
    try:
        with zipfile.ZipFile(path) as archive:
            config = json.loads(archive.read("config.json"))
            names = archive.namelist()
    except (OSError, zipfile.BadZipFile, zlib.error, KeyError, ValueError, RecursionError) as error:
        raise InputError(
            f"Keras cannot load {path}: {brief(error)}. Save or download it again."
        ) from error
    if any(name.endswith(".npz") for name in names):
        _refuse(path, "weights in a format that may be pickled")
    # The model is loaded without its optimizer and loss.
    _screen(config | {"compile_config": None} if isinstance(config, dict) else config, path)


def _screen(config: Any, path: Path) -> None:
    for entry in _serialized_objects(config):
        if not _is_known(entry):
            name = entry.get("config") if entry["class_name"] == "function" else entry["class_name"]
            module = entry.get("module")
            _refuse(path, f"{str(name)[:_MAX_QUOTED]!r} from {str(module)[:_MAX_QUOTED]!r}")


def _serialized_objects(config: Any) -> Iterator[dict[str, Any]]:
    """Yields each dict, at any depth, from which Keras would build an object."""
    waiting = [config]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            if "class_name" in value and "config" in value:
                yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value


def _is_known(entry: dict[str, Any]) -> bool:
    """Tells whether a serialized object is a value, Keras's own, or registered by the caller."""
    class_name = str(entry["class_name"])
    module = str(entry.get("module") or "keras")
    if _VALUE.fullmatch(class_name):
        return True
    name = str(entry["config"] if class_name == "function" else entry.get("registered_name"))
    if class_name in _HOLDS_CODE or name in _HOLDS_CODE:
        return False
    if keras.saving.get_registered_object(name):
        return True
    if class_name == "function":
        is_stock = module == "builtins" or _KERAS_MODULE.fullmatch(module)
        is_public = not name.startswith("_") and any(hasattr(x, name) for x in _FUNCTION_MODULES)
        return bool(is_stock and is_public and name not in ("get", "deserialize"))
    return bool(_KERAS_MODULE.fullmatch(module)) and class_name[:1].isupper()


def _refuse(path: Path, what: str) -> NoReturn:
    raise InputError(
        f"{path} names {what}, and loading that could run code. If you trust it, load it in "
        "Python and pass the model to tfexport.export()."
    )
