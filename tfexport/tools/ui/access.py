"""Decides what a name in a field may open.

The app's owner may name anything that the command line takes. A visitor may name what the app was
started with, and what is on a hub: no path, and no address.
"""

import os
import re
import secrets
import threading
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from tfexport.client.address import is_address
from tfexport.data.readers.opening import Corpus, open_dataset
from tfexport.data.readers.selection import Selection
from tfexport.data.readers.sources import HUB_ID
from tfexport.errors import InputError
from tfexport.files import user_path
from tfexport.format.options import Match
from tfexport.tools.diff.side import Side
from tfexport.tools.inspection.inspector import Inspector
from tfexport.tools.targets import open_inspector, open_side
from tfexport.tools.ui.owner import is_owner

if TYPE_CHECKING:
    from tfexport.sources.source import Source

# How many of a folder's files are checked for changes. It is far more than a model has, in case a
# name is some large folder by mistake.
_MOST_FILES = 10_000

Model = TypeVar("Model")
# Holds a semaphore for a block, and waits if it is not free. `Run.acquire` also reports the wait.
Acquire = Callable[[threading.Semaphore], AbstractContextManager[object]]


def _acquire_silently(semaphore: threading.Semaphore) -> AbstractContextManager[object]:
    return semaphore


@dataclass(frozen=True)
class Settings:
    """Holds what the app was started with."""

    host: str
    student: str = ""
    teacher: str = ""
    dataset: str = ""
    encoder: str = ""
    token: str = field(default_factory=secrets.token_urlsafe, repr=False)

    def access(self, cookies: Mapping[str, str]) -> "Access":
        """Returns what the browser that sent these cookies may open."""
        return Access(self, is_owner(cookies, self.token))


@dataclass(frozen=True)
class Access:
    """Opens tokenizers, encoders and datasets for the owner, or within limits for a visitor."""

    settings: Settings
    is_owner: bool

    def side(self, name: str, match: Match | None, acquire: Acquire = _acquire_silently) -> Side:
        """Opens a tokenizer for the Diff tab, or returns it from the cache."""
        if not (self.is_owner or name in (self.settings.student, self.settings.teacher)):
            return _SIDES.get((name, match, "hub"), lambda: _hub_side(name, match), acquire)
        if is_address(name):
            # The server may have moved on to another version. It may also never answer, so
            # nobody must wait behind it.
            return open_side(name, match)
        return _SIDES.get(
            (name, match, _change_stamp(name)), lambda: open_side(name, match), acquire
        )

    def inspector(
        self, name: str, match: Match | None, acquire: Acquire = _acquire_silently
    ) -> Inspector:
        """Opens an encoder for the Inspect tab, or returns it from the cache."""
        # Unlike a tokenizer, a model that a visitor names could fill the disk or the memory.
        if not (self.is_owner or name == self.settings.encoder):
            offer = f"only {self.settings.encoder}" if self.settings.encoder else "no model"
            raise InputError(
                f"For visitors, this server inspects {offer}. For another, open the link that "
                "tfexport ui printed, with its token."
            )
        if is_address(name):
            return open_inspector(name, match)
        key = name, match, _change_stamp(name)
        return _INSPECTORS.get(key, lambda: open_inspector(name, match), acquire)

    def dataset(self, name: str, selection: Selection) -> AbstractContextManager[Corpus]:
        """Opens a dataset. A visitor may open only the app's own, or one on Hugging Face."""
        if self.is_owner or name == self.settings.dataset:
            return open_dataset(name, selection)
        if not HUB_ID.fullmatch(name):
            raise InputError(
                "This server reads no files of its own for visitors. Upload a file, or give a "
                "Hugging Face dataset as org/name."
            )
        return open_dataset(name, selection, hub_only=True)


def _change_stamp(name: str) -> int | None:
    """Returns a hash that changes with a path or any file under it, or None for no such path.

    A folder's own time would miss a file that is overwritten.
    """
    try:
        path = user_path(name)
        inside = filter(Path.exists, islice(path.rglob("*"), _MOST_FILES))
        stats = map(Path.stat, [path, *inside])
        return hash(frozenset((stat.st_ino, stat.st_ctime_ns, stat.st_size) for stat in stats))
    except (OSError, ValueError):
        return None


class _ModelCache(Generic[Model]):
    """Keeps the models that were used last. One loads at a time, so none is loaded twice."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._loading = threading.Semaphore()
        self._lock = threading.Lock()
        # The least recently used comes first.
        self._models: dict[Hashable, Model] = {}

    def get(self, key: Hashable, load: Callable[[], Model], acquire: Acquire) -> Model:
        if model := self._models.get(key):
            return self._mark_used(key, model)
        with acquire(self._loading):
            return self._mark_used(key, self._models.get(key) or load())

    def _mark_used(self, key: Hashable, model: Model) -> Model:
        with self._lock:
            others = [entry for entry in self._models.items() if entry[0] != key]
            self._models = dict([*others, (key, model)][-self._capacity :])
        return model


_SIDES: _ModelCache[Side] = _ModelCache(capacity=6)
_INSPECTORS: _ModelCache[Inspector] = _ModelCache(capacity=1)


def _hub_side(name: str, match: Match | None) -> Side:
    """Opens the tokenizer that a visitor names. A repository gets the match `original`."""
    source = _hub_source(name, match)
    from tfexport.tools.diff import compiled

    if not match and "/" in name:
        match = "original"
    return compiled.side_of(name, source, match)


def _hub_source(name: str, match: Match | None) -> "Source":
    """Opens a built-in preset, or a repository with a `tokenizer.json` that names no other file.

    KerasHub must not load a stranger's repository, since a config there may name any file here.
    """
    is_preset = re.fullmatch(r"\w[\w.-]*", name) and not os.path.lexists(name)
    if is_preset or (HUB_ID.fullmatch(name) and match in (None, "original")):
        from tfexport.sources.hf.source import HFSource
        from tfexport.sources.opening import open_source

        source = open_source(name if is_preset else f"hf://{name}")
        if is_preset or (isinstance(source, HFSource) and source.repo.is_self_contained):
            return source
    raise InputError(
        "This server opens no paths or addresses for visitors. Give a KerasHub preset's name, or "
        "a Hugging Face org/model that has a tokenizer.json, with the match original."
    )
