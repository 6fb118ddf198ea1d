"""`assets.extra/tfexport.json`: what an export is, where it came from, and how it was checked."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from tfexport.errors import InputError

FORMAT_VERSION = 1
EXTRA = "assets.extra"
FILE_NAME = "tfexport.json"
WARMUP_FILE = f"{EXTRA}/tf_serving_warmup_requests"
CONFIG_FILE = f"{EXTRA}/saved_model_config.pb"
# TF-Serving's `SavedModelConfig` with `session_overrides { disable_meta_optimizer: true }`. Its
# Python package lacks that message.
NO_OPTIMIZER = b"\x0a\x02\x18\x01"
# TF-Serving does not serve `assets.extra`, so the `info` signature reads the copy in `assets`.
_COPIES = (f"{EXTRA}/{FILE_NAME}", f"assets/{FILE_NAME}")


@dataclass(frozen=True)
class Manifest:
    """docs/format.md describes each field."""

    name: str
    source: dict[str, Any]
    match: str
    special_tokens: str
    tokenizer: dict[str, Any]
    teacher: dict[str, Any] | None
    model: dict[str, Any] | None
    chat: dict[str, Any] | None
    limits: dict[str, int]
    signatures: list[str]
    libraries: dict[str, str]
    encoder: dict[str, Any] | None = None
    classifier: dict[str, Any] | None = None
    ops: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    verification: dict[str, Any] | None = None
    format_version: int = FORMAT_VERSION
    graph: dict[str, Any] | None = None
    predictor: dict[str, Any] | None = None
    token_head: dict[str, Any] | None = None
    sentence: dict[str, Any] | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    default_signature: str = "tokenize"
    full_row: dict[str, int] | None = None

    @property
    def task(self) -> str:
        """This is the signature that does the model's own task.

        It is `default_signature`, but for a stored export whose `serving_default` embeds or
        generates although its model has a head for something else.
        """
        heads = ("predict", "encode", "tag", "answer", "fill_mask")
        return next((name for name in heads if name in self.signatures), self.default_signature)

    @property
    def dtype(self) -> str:
        return (self.graph or {}).get("dtype", "float32")

    def to_json(self, indent: int | None = None) -> str:
        return json.dumps(asdict(self), indent=indent)

    @classmethod
    def from_json(cls, text: str | bytes, origin: str) -> Self:
        try:
            content = json.loads(text)
            if (found := content["format_version"]) <= FORMAT_VERSION:
                # A stored manifest may not name it, and then it is the first of these.
                order = ("predict", "generate", "classify", "embed")
                first = next((name for name in order if name in content["signatures"]), "tokenize")
                content.setdefault("default_signature", first)
                return cls(**{f.name: content[f.name] for f in fields(cls) if f.name in content})
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"The manifest of {origin} is damaged. Export it again.") from error
        raise InputError(
            f"{origin} has format version {found}, and this tfexport reads up to "
            f"{FORMAT_VERSION}. Upgrade tfexport."
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.from_json((folder / _COPIES[0]).read_bytes(), str(folder))
        except OSError as error:
            raise InputError(
                f"{folder} has no readable {_COPIES[0]}. Give a folder that tfexport wrote."
            ) from error

    def write(self, folder: Path) -> None:
        (folder / _COPIES[0]).write_text(self.to_json(indent=2) + "\n")
        if "info" in self.signatures:
            (folder / _COPIES[1]).write_text(self.to_json() + "\n")


def has_manifest(folder: Path) -> bool:
    """Tells whether tfexport wrote this SavedModel."""
    return any((folder / copy).exists() for copy in _COPIES)


def checksums(folder: Path) -> dict[str, str]:
    """The SHA-256 of every file but the manifest."""
    sums = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and name not in _COPIES:
            with path.open("rb") as file:
                sums[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return sums
