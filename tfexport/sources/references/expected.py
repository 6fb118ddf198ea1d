"""Stores the references' answers with an export, so that `verify` works offline and later."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tfexport.errors import TooOldError, VerificationError
from tfexport.format.manifest import EXTRA
from tfexport.tokenizer.pipeline import Pipeline

REFERENCE = f"{EXTRA}/reference"
PREPROCESSOR = f"{REFERENCE}/preprocessor.json"
# The fields of `Expected` that are stored apart, and their files.
_PIPELINE_FILES = {"pipeline": "tokenizer.json", "teacher_pipeline": "teacher.json"}

# A row's inputs and outputs, under their names in a signature.
Answers = dict[str, Any]


@dataclass(frozen=True)
class Continuation:
    """Holds a prompt's greedy continuation, and how close each step was to going another way."""

    prompt: list[int]
    # The generated ids, with any end token.
    ids: list[int]
    logprobs: list[float]
    # At each step, the second likeliest id, and by how much it lost.
    runners_up: list[int]
    margins: list[float]
    # At each step, the few likeliest ids and their log-probabilities.
    top_ids: list[list[int]] = field(default_factory=list)
    top_logprobs: list[list[float]] = field(default_factory=list)
    # What Python's decoder makes of `ids`, if that is valid UTF-8.
    text: str | None = None


@dataclass
class Expected:
    """Holds what the references answered at export. Each signature adds its own answers."""

    texts: list[str] = field(default_factory=list)
    ids: list[list[int]] = field(default_factory=list)
    teacher_ids: list[list[int]] | None = None
    # Keyed by text: the preprocessor's features, and the model's continuation.
    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    continuations: dict[str, Continuation] = field(default_factory=dict)
    # How to rebuild the KerasHub tokenizer that gave `ids`, if one did.
    keras_hub: dict[str, Any] | None = None
    # The tokenizer that gave `ids`. None for KerasHub's raw graph of a class that tfexport cannot
    # describe.
    pipeline: Pipeline | None = None
    teacher_pipeline: Pipeline | None = None
    # The model's answers, under `texts`, `pairs`, `predictions` or a signature's name.
    encoder: dict[str, list[Answers]] = field(default_factory=dict)
    # The `template` and the `special_tokens_map`, with which this export can be a preprocessor.
    preprocessor: dict[str, Any] | None = None

    def without(self, texts: Collection[str]) -> Self:
        """Returns the answers that hold none of `texts`, as a user's corpus must not be stored."""

        def is_public(case: Answers) -> bool:
            values = case.get("inputs", {}).values() or (case.get("text"), case.get("text_pair"))
            return not any(isinstance(value, str) and value in texts for value in values)

        return replace(
            self,
            continuations={
                text: case for text, case in self.continuations.items() if text not in texts
            },
            encoder={kind: list(filter(is_public, cases)) for kind, cases in self.encoder.items()},
        )

    def write(self, folder: Path) -> None:
        """Writes the answers into the export's version `folder`."""
        reference_folder = folder / REFERENCE
        reference_folder.mkdir(exist_ok=True)
        content = asdict(self)
        for key, name in _PIPELINE_FILES.items():
            if pipeline := content.pop(key):
                (reference_folder / name).write_text(pipeline["text"], encoding="utf-8")
        if preprocessor := content.pop("preprocessor"):
            (folder / PREPROCESSOR).write_text(json.dumps(preprocessor))
        (reference_folder / "expected.json").write_text(json.dumps(content, separators=(",", ":")))

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Reads the answers from the export's version `folder`."""
        reference_folder = folder / REFERENCE
        try:
            content = json.loads((reference_folder / "expected.json").read_bytes())
            for key, name in _PIPELINE_FILES.items():
                file = reference_folder / name
                content[key] = Pipeline(file.read_text("utf-8")) if file.exists() else None
            stored = content.pop("continuations").items()
            unknown = [name for name in content if name not in cls.__annotations__]
            for _, case in stored:
                unknown += [name for name in case if name not in Continuation.__annotations__]
            if unknown:
                raise TooOldError(f"answers of the kind {unknown[0]!r}")
            continuations = {text: Continuation(**case) for text, case in stored}
            return cls(continuations=continuations, **content)
        except TooOldError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise VerificationError(
                f"The reference in {reference_folder} is missing or damaged.",
                "Restore it, or export again.",
            ) from error
