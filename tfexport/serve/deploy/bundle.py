"""Writes a folder that deploys models. It deletes nothing, and loses no edit."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from tfexport.errors import InputError
from tfexport.files import read_json
from tfexport.format.manifest import Manifest, checksums, has_manifest
from tfexport.format.versions import versions
from tfexport.progress import log, step
from tfexport.serve.config import ServedModel
from tfexport.serve.deploy.bundle_files import OVERLAY, app_name, bundle_files

# This holds the `--image` that was given, and the checksum of each text file as it was written.
_RECORD_FILE = ".tfexport-bundle.json"
# This is Docker's grammar for an image's name without a tag.
_NAME_COMPONENT = "[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REPOSITORY = re.compile(
    f"(?:[A-Za-z0-9.-]+(?::[0-9]+)?/)?{_NAME_COMPONENT}(?:/{_NAME_COMPONENT})*"
)

# An error names at most this many files.
_MAX_NAMED_FILES = 12


class Bundle(NamedTuple):
    """Describes a bundle that has been written. The images' names include their tags."""

    # Each model is pinned to the versions that the bundle holds.
    models: list[ServedModel]
    image: str
    gateway_image: str | None


def write_bundle(
    models: Sequence[ServedModel], folder: Path, force: bool, gateway: bool, image: str | None
) -> Bundle:
    """Writes or updates the bundle in `folder`.

    Only `force` lets it change a text file that is there. A file that the user edited is then kept
    under another name.
    """
    if versions(folder) or (folder / "saved_model.pb").exists():
        raise InputError(f"{folder} is an export. End the command with a folder for the bundle.")
    record = read_json(folder / _RECORD_FILE)
    image = image or record.get("image")
    if image and not _REPOSITORY.fullmatch(image):
        raise InputError(
            f"--image {image} must be REGISTRY/NAME, in lower case and with no tag. The tag comes "
            "from the content."
        )
    models = [replace(model, pinned=tuple(model.versions())) for model in models]
    sources = {
        f"models/{model.name}/{number}": versions(model.base)[number]
        for model in models
        for number in model.pinned
    }
    version_checksums = {
        name: _checked_checksums(source, folder / name, gateway) for name, source in sources.items()
    }
    repository = image or app_name(models)
    files, tagged_image, gateway_image = bundle_files(
        models, version_checksums, repository, gateway
    )
    if (folder / OVERLAY).exists():
        del files[OVERLAY]
    try:
        changed = [name for name, text in files.items() if _differs(folder / name, text)]
        if changed and not force:
            raise InputError(
                f"This would overwrite {', '.join(changed[:_MAX_NAMED_FILES])} in {folder}. "
                "Use --force, or choose another folder."
            )
        _add_versions(folder, sources)
        for name in changed:
            if _checksum((folder / name).read_bytes()) != record.get("files", {}).get(name):
                _set_aside(folder / name)
        written = {name: _checksum(text.encode()) for name, text in files.items()}
        record = {"image": image, "files": record.get("files", {}) | written}
        for name, text in (files | {_RECORD_FILE: json.dumps(record, indent=2) + "\n"}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, "utf-8", newline="\n")
    except OSError as error:
        raise InputError(
            f"Cannot write in {folder}: {error.strerror or error}. Choose another folder."
        ) from error
    return Bundle(models, tagged_image, gateway_image)


def _checked_checksums(source: Path, target: Path, gateway: bool) -> dict[str, str]:
    """Returns the checksums of a version's files, or raises if it cannot go to `target`."""
    step(f"Checking the files of {source}")
    actual = checksums(source)
    if has_manifest(source):
        manifest = Manifest.read(source)
        damaged = [name for name, digest in manifest.files.items() if actual.get(name) != digest]
        actual["manifest"] = _checksum(manifest.to_json().encode())
        target_differs = target.exists() and Manifest.read(target) != manifest
    elif gateway:
        raise InputError(
            f"tfexport did not write {source}, so the gateway cannot call it. Leave out --gateway."
        )
    else:
        damaged = [] if "saved_model.pb" in actual else ["saved_model.pb"]
        target_differs = target.exists() and checksums(target) != actual
    if damaged:
        raise InputError(
            f"{source} is damaged: {', '.join(damaged)} changed or went missing since the export. "
            "Name another version, or retire this one with `tfexport versions`."
        )
    if target_differs:
        raise InputError(f"{target} is another model than {source}. Move it away.")
    return actual


def _add_versions(folder: Path, sources: Mapping[str, Path]) -> None:
    """Copies in each version that `folder` lacks. A version appears whole or not at all."""
    for name, source in sources.items():
        if not (target := folder / name).exists():
            step(f"Adding {source}")
            partial = target.with_name(f".unpublished-{target.name}")
            shutil.rmtree(partial, ignore_errors=True)
            # A hard link would change with the file, and only our own versions never do.
            copy = _link_or_copy if has_manifest(source) else shutil.copy2
            shutil.copytree(source, partial, copy_function=copy).rename(target)


def _set_aside(file: Path) -> None:
    """Renames `file` to the first free `NAME.edited-N`."""
    names = (file.with_name(f"{file.name}.edited-{number}") for number in count(1))
    kept = file.rename(next(name for name in names if not name.exists()))
    log.warning("%s may have been edited, and is kept as %s.", file, kept.name)


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _differs(file: Path, text: str) -> bool:
    return file.exists() and file.read_bytes() != text.encode()


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
