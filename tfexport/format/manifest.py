"""The manifest says what an export is, where it came from, and how it was checked."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

from tfexport.errors import InputError
from tfexport.format.manifest_sections import (
    ChatInfo,
    ClassifierInfo,
    EncoderInfo,
    ExportLimits,
    GraphInfo,
    LanguageModelInfo,
    PredictorInfo,
    RowMemory,
    SentenceInfo,
    SourceInfo,
    SparseInfo,
    TeacherInfo,
    TokenHeadInfo,
    TokenizerInfo,
    VerificationInfo,
)
from tfexport.format.manifest_upgrade import upgraded
from tfexport.format.signature_record import Signature
from tfexport.format.signatures import SIGNATURES

FORMAT_VERSION = 1
EXTRA = "assets.extra"
FILE_NAME = "tfexport.json"
WARMUP_FILE = f"{EXTRA}/tf_serving_warmup_requests"
CONFIG_FILE = f"{EXTRA}/saved_model_config.pb"
# TF-Serving's `SavedModelConfig` with `session_overrides { disable_meta_optimizer: true }`. Its
# Python package lacks that message.
NO_OPTIMIZER = b"\x0a\x02\x18\x01"
_MANIFEST_PATH = f"{EXTRA}/{FILE_NAME}"
# TF-Serving does not serve `assets.extra`, so the `info` signature reads this copy in `assets`.
_SERVED_COPY_PATH = f"assets/{FILE_NAME}"
_COPIES = (_MANIFEST_PATH, _SERVED_COPY_PATH)


@dataclass(frozen=True)
class Manifest:
    """This says what an export is. docs/reference/format.md describes each field."""

    name: str
    source: SourceInfo
    match: str
    special_tokens: str
    # A model that reads strings in its own code has no tokenizer.
    tokenizer: TokenizerInfo | None
    teacher: TeacherInfo | None
    model: LanguageModelInfo | None
    chat: ChatInfo | None
    limits: ExportLimits
    signatures: list[str]
    libraries: dict[str, str]
    encoder: EncoderInfo | None = None
    classifier: ClassifierInfo | None = None
    sparse: SparseInfo | None = None
    ops: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    verification: VerificationInfo | None = None
    format_version: int = FORMAT_VERSION
    graph: GraphInfo | None = None
    predictor: PredictorInfo | None = None
    token_head: TokenHeadInfo | None = None
    sentence: SentenceInfo | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    default_signature: str = "tokenize"
    full_row: RowMemory | None = None
    # The weights that are stored in 16 bits take this much more once a server has widened them.
    widened_bytes: int = 0

    @property
    def task(self) -> str:
        """This is the signature that does the model's own task.

        It is `default_signature`, but for a stored export whose `serving_default` embeds or
        generates although its model has a head for something else.
        """
        if self.default_signature == "encode_sparse":
            return self.default_signature
        heads = ("predict", "encode", "tag", "answer", "fill_mask")
        return next((name for name in heads if name in self.signatures), self.default_signature)

    @property
    def dtype(self) -> str:
        return self.graph.dtype if self.graph else "float32"

    def signature(self, name: str) -> Signature:
        """Returns the record of a signature, with the inputs that it has in this export."""
        record = SIGNATURES[self.default_signature if name == "serving_default" else name]
        if record.name == "predict" and self.predictor:
            record = replace(record, inputs=self.predictor.signature_inputs)
        return record.as_default() if name == "serving_default" else record

    def to_json(self, indent: int | None = None) -> str:
        return json.dumps(asdict(self), indent=indent)

    @classmethod
    def from_json(cls, text: str | bytes, origin: str) -> Self:
        """Parses and upgrades a stored manifest. `origin` names the export in an error."""
        try:
            content = json.loads(text)
            if (version := content["format_version"]) <= FORMAT_VERSION:
                return _parser().validate_python(upgraded(content))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"The manifest of {origin} is damaged. Export it again.") from error
        raise InputError(
            f"{origin} has format version {version}, and this tfexport reads up to "
            f"{FORMAT_VERSION}. Upgrade tfexport."
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.from_json((folder / _MANIFEST_PATH).read_bytes(), str(folder))
        except OSError as error:
            raise InputError(
                f"{folder} has no readable {_MANIFEST_PATH}. Give a folder that tfexport wrote."
            ) from error

    def write(self, folder: Path) -> None:
        (folder / _MANIFEST_PATH).write_text(self.to_json(indent=2) + "\n")
        if "info" in self.signatures:
            (folder / _SERVED_COPY_PATH).write_text(self.to_json() + "\n")


@cache
def _parser() -> Any:
    """Returns what checks JSON against `Manifest`. It drops the keys of a newer release."""
    from pydantic import TypeAdapter

    return TypeAdapter(Manifest)


def has_manifest(folder: Path) -> bool:
    """Tells whether tfexport wrote this SavedModel."""
    return any((folder / copy).exists() for copy in _COPIES)


def checksums(folder: Path) -> dict[str, str]:
    """Returns the SHA-256 of every file but the manifest, by its path within `folder`."""
    sums = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and name not in _COPIES:
            with path.open("rb") as file:
                sums[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return sums
