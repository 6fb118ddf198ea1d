"""Turns what the user typed into files on disk."""

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from tfexport.errors import InputError
from tfexport.files import read_json, user_path
from tfexport.format.options import Hub
from tfexport.format.versions import versions
from tfexport.models.kerashub.versions import upgrade_advice
from tfexport.progress import log
from tfexport.sources import hubs

_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+")
# How much of a commit's hash is shown, and how many presets are suggested for a misspelt one.
_SHOWN_HASH_LENGTH = 12
_MAX_SUGGESTIONS = 5
# Presets that Keras converted from these checkpoints without further training.
PUBLISHERS = {
    "gpt2_base_en": "openai-community/gpt2",
    "gpt2_medium_en": "openai-community/gpt2-medium",
    "gpt2_large_en": "openai-community/gpt2-large",
    "gpt2_extra_large_en": "openai-community/gpt2-xl",
}


@dataclass(frozen=True)
class Location:
    """A location says where a source's files are on disk, and where they came from."""

    name: str
    path: Path
    # What was really read, for people and for the manifest.
    used: str
    revision: str | None = None
    # Whether the user named it as KerasHub does, whatever format its files have.
    named_for_keras: bool = False
    # What to give `from_preset` in the place of `path`, where the folder may still lack files.
    handle: str | None = None
    # This downloads the weights, which come only once the config has been accepted.
    fetch_weights: Callable[[], object] = lambda: None

    @property
    def is_keras_file(self) -> bool:
        return self.path.suffix == ".keras" and self.path.is_file()

    @property
    def is_preset(self) -> bool:
        return "registered_name" in read_json(self.path / "config.json")

    @property
    def is_published_preset(self) -> bool:
        """Tells whether Keras published this, so that no user can have trained it further."""
        return self.used.startswith(("hf://keras/", "kaggle://keras/")) or self.used in _handles()

    @property
    def is_hugging_face(self) -> bool:
        """Tells whether its files are in Hugging Face's formats, and not in those of Keras."""
        is_saved_layer = (self.path / "assets/tokenizer").is_dir()
        return not (self.is_keras_file or self.is_preset or is_saved_layer)

    def announce(self) -> None:
        """Tells the user what is being read."""
        shown = f" (revision {self.revision[:_SHOWN_HASH_LENGTH]})" if self.revision else ""
        log.info("Using %s%s", self.used, shown)


def locate(source: str, hub: Hub, with_weights: bool, revision: str | None = None) -> Location:
    """Finds a preset's name, `org/model`, a hub's address or a path, and fetches what it must."""
    scheme, separator, rest = source.partition("://")
    if separator and scheme == "hf":
        return replace(_from_hugging_face(rest, revision), named_for_keras=True)
    path = user_path(source)
    is_file_name = path.suffix in (".keras", ".json")
    if _REPOSITORY.fullmatch(source) and not (is_file_name or path.exists()):
        return _from_hugging_face(source, revision)
    if revision:
        raise InputError(f"--revision is for org/model or hf://…, and {source!r} is neither.")
    if separator and scheme == "kaggle":
        return _from_kaggle(rest, with_weights)
    if separator:
        raise InputError(f"{scheme}:// is not a source. Use hf://, kaggle:// or a local folder.")

    # As in KerasHub, a preset's name wins over a folder of that name; ./NAME is the folder.
    is_word = re.fullmatch(r"\w[\w.-]*", source) and not is_file_name
    if is_word and (source in _presets() or not path.exists()):
        return _from_preset(source, hub, with_weights)
    if source and path.exists():
        _refuse_saved_model(path)
        path = path.absolute()
        named = path.resolve().parent if path.name == "tokenizer.json" else path.resolve()
        return Location(named.name.removesuffix(".keras").removesuffix(".json"), path, source)
    raise InputError(
        f"There is no file or folder {source!r}. Give a preset name, org/model, hf://…, "
        "kaggle://… or a path."
    )


def _refuse_saved_model(path: Path) -> None:
    """Raises for a SavedModel, unless its folder also holds a config or a vocabulary."""
    folders = (path, *versions(path).values())
    is_saved_model = any((folder / "saved_model.pb").is_file() for folder in folders)
    has_source_files = any(path.glob("*.json")) or any(path.glob("*.txt"))
    if path.name == "saved_model.pb" or (is_saved_model and not has_source_files):
        raise InputError(
            f"{path} is already a SavedModel, which is not a source. Give the model that it was "
            "made from."
        )


def locate_base_model(name: object, revision: str | None, adapter: Path) -> Location:
    """Finds the model that an adapter names. A relative path may also start at the adapter."""
    text = str(name or "")
    if text:
        for path in (user_path(text), adapter / text):
            if path.is_dir():
                return Location(path.name, path.absolute(), text)
    # Some of the first models, such as gpt2, have no organization in their name.
    if re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text):
        return _from_hugging_face(text, revision)
    raise InputError(
        f"The adapter in {adapter} names {name!r} as its base model, and there is no such folder. "
        "Correct base_model_name_or_path in adapter_config.json, or put the model beside it."
    )


def _presets() -> dict[str, dict]:
    import keras_hub

    return keras_hub.models.Backbone.presets | keras_hub.models.Task.presets


def _handles() -> set[str]:
    return {preset["kaggle_handle"] for preset in _presets().values()}


def _hugging_face_location(repo: str, folder: Path) -> Location:
    return Location(repo.rpartition("/")[2], folder, f"hf://{repo}", revision=folder.name)


def _from_hugging_face(repo: str, revision: str | None = None) -> Location:
    folder = hubs.hugging_face(repo, False, revision)
    # The weights are fetched by this commit, so that they go with the files that have been read.
    weights = cache(partial(hubs.hugging_face, repo, True, folder.name))
    return replace(_hugging_face_location(repo, folder), fetch_weights=weights)


def _kaggle_location(handle: str, folder: Path) -> Location:
    used = f"kaggle://{handle}"
    variant = handle.split("/")[3]
    return Location(variant, folder, used, folder.name, named_for_keras=True)


def _from_kaggle(handle: str, with_weights: bool) -> Location:
    location = _kaggle_location(handle, hubs.kaggle(handle, with_weights))
    return location if with_weights else replace(location, handle=location.used)


def _from_preset(name: str, hub: Hub, with_weights: bool) -> Location:
    presets = _presets()
    if name not in presets:
        starting = [preset for preset in presets if preset.startswith(name.lower())]
        near = list(dict.fromkeys(difflib.get_close_matches(name.lower(), presets) + starting))
        hint = f"Did you mean {', '.join(near[:_MAX_SUGGESTIONS])}? " if near else ""
        raise InputError(
            f"{name!r} is not a KerasHub preset, a file or a folder. {hint}"
            f"For a Hugging Face model, write org/model.{upgrade_advice()}"
        )
    handle = presets[name]["kaggle_handle"].removeprefix("kaggle://")
    location = _on_disk(name, handle, hub, with_weights) or _download(
        name, handle, hub, with_weights
    )
    return replace(location, name=name, named_for_keras=True)


def _repositories(name: str, hub: Hub) -> list[str]:
    """Returns the Hugging Face repositories to try for a preset: Keras's, then its publisher's."""
    if hub == "kaggle":
        return []
    repos = [f"keras/{name}"]
    if name in PUBLISHERS:
        repos.append(PUBLISHERS[name])
    return repos


def _on_disk(name: str, handle: str, hub: Hub, with_weights: bool) -> Location | None:
    """Returns the preset from a hub's cache, if one has all the files that will be read."""
    assets = ["assets/tokenizer/vocabulary.json", "assets/tokenizer/merges.txt"]
    keras_files = ["tokenizer.json", *assets]
    publisher_files = ["tokenizer.json", "vocab.json", "merges.txt"]
    if with_weights:
        keras_files.append("model.weights.h5")
        publisher_files.append("model.safetensors")
    if name not in PUBLISHERS:
        # KerasHub fetches only what it needs, and without this a task would pass for its backbone.
        keras_files.append("task.json")
    if hub != "hf" and (folder := hubs.cached_kaggle(handle, keras_files)):
        return _kaggle_location(handle, folder)
    for repo, files in zip(_repositories(name, hub), (keras_files, publisher_files), strict=False):
        if folder := hubs.cached_hugging_face(repo, files):
            return _hugging_face_location(repo, folder)
    return None


def _download(name: str, handle: str, hub: Hub, with_weights: bool) -> Location:
    attempts = [partial(_from_hugging_face, repo) for repo in _repositories(name, hub)]
    if hub != "hf":
        attempts.append(partial(_from_kaggle, handle, with_weights))
    failures = []
    for fetch in attempts:
        try:
            return fetch()
        except hubs.UnavailableError as error:
            failures.append(f"\n- {error}")
    raise InputError(f"No hub gave the preset {name}:{''.join(failures)}")
