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
from typing import Any

import keras

from tfexport.errors import InputError, brief
from tfexport.files import read_json
from tfexport.sources.hubs import PRESET_CONFIGS

_OWN_MODULE = re.compile(r"keras(_hub|_nlp)?(\.\w+)*")
_VALUE = re.compile(r"__(tuple|keras_tensor|numpy|tensor|bytes|slice|ellipsis)__")
# These hold code, or load it from a file.
_HOLDS_CODE = ("Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
_FUNCTIONS = (keras.activations, keras.losses, keras.metrics)


def screen_preset(folder: Path) -> None:
    for name in PRESET_CONFIGS:
        _screen(read_json(folder / name), folder / name)


def screen_keras_file(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            config, names = json.loads(archive.read("config.json")), archive.namelist()
    except (OSError, zipfile.BadZipFile, zlib.error, KeyError, ValueError, RecursionError) as error:
        raise InputError(
            f"Keras cannot load {path}: {brief(error)}. Save or download it again."
        ) from error
    if any(name.endswith(".npz") for name in names):
        _refuse(path, "weights in a format that may be pickled")
    # The model is loaded without its optimizer and loss.
    _screen(config | {"compile_config": None} if isinstance(config, dict) else config, path)


def _screen(config: Any, path: Path) -> None:
    for found in _objects(config):
        if not _is_known(found):
            name = found.get("config") if found["class_name"] == "function" else found["class_name"]
            _refuse(path, f"{str(name)[:80]!r} from {str(found.get('module'))[:80]!r}")


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    waiting = [config]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            if "class_name" in value and "config" in value:
                yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value


def _is_known(found: dict[str, Any]) -> bool:
    kind, module = str(found["class_name"]), str(found.get("module") or "keras")
    if _VALUE.fullmatch(kind):
        return True
    name = str(found["config"] if kind == "function" else found.get("registered_name"))
    if kind in _HOLDS_CODE or name in _HOLDS_CODE:
        return False
    if keras.saving.get_registered_object(name):
        return True
    if kind == "function":
        is_own = module == "builtins" or _OWN_MODULE.fullmatch(module)
        is_named = not name.startswith("_") and any(hasattr(home, name) for home in _FUNCTIONS)
        return bool(is_own and is_named and name not in ("get", "deserialize"))
    return bool(_OWN_MODULE.fullmatch(module)) and kind[:1].isupper()


def _refuse(path: Path, what: str) -> None:
    raise InputError(
        f"{path} names {what}, and loading that could run code. If you trust it, load it in "
        "Python and pass the model to tfexport.export()."
    )
