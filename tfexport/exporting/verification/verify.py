"""Defines `tfexport.verify`, and the checks that it shares with every export."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from tfexport.client.address import parse_address
from tfexport.client.api import Client
from tfexport.data.readers.opening import open_dataset
from tfexport.data.readers.selection import Selection
from tfexport.errors import InputError, TooOldError, VerificationError
from tfexport.exporting.verification.serving_subprocess import ServingSubprocess
from tfexport.files import user_path
from tfexport.format.manifest import Manifest, checksums
from tfexport.format.options import Match
from tfexport.format.versions import find_version, retired, versions
from tfexport.progress import count, log, step
from tfexport.sources.references.drift import find_drift, installed_reference
from tfexport.sources.references.expected import REFERENCE, Expected
from tfexport.sources.references.parity import Served, check_ids, served_encoder
from tfexport.sources.references.pipelines import Encode, pipeline_reference

PathLike = str | os.PathLike[str]
_SERVER_TIMEOUT_SECONDS = 300
# A longer text of a corpus is checked in pieces of at most this many characters.
_MAX_PIECE_CHARACTERS = 4000
_MAX_BYTES_PER_CHARACTER = 4
_GPU_ADVICE = (
    "If the server has a GPU, give --gpu, which allows for its TensorFloat-32 rounding, or turn "
    "that off with NVIDIA_TF32_OVERRIDE=0 in the server's environment."
)


@dataclass(frozen=True)
class Report:
    """Describes an export that passed. One that fails raises `VerificationError` instead."""

    path: Path
    manifest: Manifest
    # How many texts gave the reference's ids.
    texts: int
    # How the installed libraries now differ from the ones that made the export, if they do.
    drift: str | None = None
    warnings: list[str] = field(default_factory=list)
    # In bfloat16: `cosine` to the float32 reference, and a decoder's `kl` and `top_1` on `tokens`.
    distance: dict[str, float] | None = None


def check_signatures(
    served: Served,
    manifest: Manifest,
    expected: Expected,
    reference: Encode | None,
    has_gpu: bool = False,
) -> dict[str, float] | None:
    """Runs the check of every signature. Returns a bfloat16 export's distance, or else None.

    With `has_gpu`, a GPU's rounding passes.
    """
    from tfexport.exporting.signatures.shared.checks import CheckRun
    from tfexport.exporting.signatures.shared.tolerances import FLOAT32, GPU
    from tfexport.exporting.verification.bfloat16_distance import measure_distance

    run = CheckRun(served, manifest, expected, reference, GPU if has_gpu else FLOAT32)
    checks = checks_of(manifest)
    # A difference in ids explains every other, so it goes first.
    if "tokenize" in checks:
        checks.pop("tokenize")(run)
    distance = measure_distance(run) if manifest.dtype == "bfloat16" else None
    for check in checks.values():
        check(run)
    return distance


def checks_of(manifest: Manifest) -> dict[str, Callable[..., None]]:
    """Returns, for each signature of an export, its check, which takes a `CheckRun`.

    Raises `TooOldError` if the export has a signature or a match that this tfexport lacks.
    """
    from tfexport.exporting.signatures.base import builder_classes

    names = manifest.signatures
    owners = {name: builder for builder in builder_classes() for name in builder.signatures}
    needed = (manifest.default_signature if name == "serving_default" else name for name in names)
    if unknown := [name for name in needed if name not in owners]:
        raise TooOldError(f"the signature {unknown[0]}")
    owners["serving_default"] = owners[manifest.default_signature]
    if manifest.match not in (*get_args(Match), "keras-graph"):
        raise TooOldError(f"the match {manifest.match}")
    return {name: getattr(owners[name], f"check_{name}") for name in names}


def verify(
    out: PathLike,
    corpus: PathLike | Iterable[PathLike] = (),
    server: str | Client | None = None,
    *,
    column: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    gpu: bool = False,
) -> Report:
    """Checks the newest version under `out`, or the version `out`, against its stored reference.

    Each `corpus` is a dataset on which to compare ids too, read by `column`, `encoding` and
    `delimiter`. With `server`, an address or a `Client`, the checks run against that live server.
    `gpu` says that it runs on a GPU, whose coarser rounding then passes.
    """
    if gpu and not server:
        raise InputError("--gpu describes a live server. Give --server, or leave it out.")
    if isinstance(server, str):
        with Client(parse_address(server).text, timeout=_SERVER_TIMEOUT_SECONDS) as client:
            return verify(
                out, corpus, client, column=column, encoding=encoding, delimiter=delimiter, gpu=gpu
            )
    base = user_path(out)
    folder = find_version(base)
    if server and server.version is not None and folder != base:
        published = versions(base)
        if server.version not in published:
            raise InputError(f"{base} has no version {server.version} to compare the server with.")
        folder = published[server.version]
    manifest = Manifest.read(folder)
    texts = read_corpus(corpus, column, encoding, delimiter, manifest.limits.max_text_bytes)

    step(f"Checking the files of {folder}")
    actual = checksums(folder)
    if changed := [name for name, digest in manifest.files.items() if actual.get(name) != digest]:
        raise VerificationError(
            f"{folder} is damaged: {', '.join(changed)} changed or went missing since the export. "
            f"Restore it, or export again.{_symptom(folder, manifest, changed)}"
        )
    if "saved_model.pb" not in manifest.files:
        raise VerificationError(f"The manifest of {folder} lists no checksums. Export it again.")
    warnings = []
    if added := sorted(actual.keys() - manifest.files.keys()):
        warnings.append(f"{', '.join(added)} did not come with the export, and is not checked.")
    if server:
        _require_same_version(server, folder, manifest)
    expected, distance = _check(folder, manifest, texts, server, gpu)
    for warning in warnings:
        log.warning("%s", warning)
    step("Comparing the installed libraries with the stored reference")
    if drift := find_drift(manifest, expected):
        log.warning("%s", drift)
    return Report(folder, manifest, len(expected.texts) + len(texts), drift, warnings, distance)


def read_corpus(
    corpus: PathLike | Iterable[PathLike],
    column: str | None,
    encoding: str | None,
    delimiter: str | None,
    max_text_bytes: int,
) -> list[str]:
    """Returns the texts of all the datasets in `corpus`, with long ones cut into pieces."""
    files = [corpus] if isinstance(corpus, str | os.PathLike) else list(corpus)
    if (column or encoding or delimiter) and not files:
        raise InputError(
            "--column, --encoding and --delimiter say how to read --corpus. Give that too."
        )
    selection = Selection(
        column=column, encoding=encoding, delimiter=delimiter, reads_all_text=True
    )
    return [
        text for file in files for text in corpus_texts(os.fspath(file), selection, max_text_bytes)
    ]


def corpus_texts(dataset: str, selection: Selection, max_text_bytes: int) -> Iterator[str]:
    """Yields a dataset's texts. A long one comes in pieces, which end at a line if one is near."""
    size = min(_MAX_PIECE_CHARACTERS, max_text_bytes // _MAX_BYTES_PER_CHARACTER)
    with open_dataset(dataset, selection) as corpus:
        for text in corpus.texts:
            start = 0
            while start < len(text):
                line_end = text.rfind("\n", start + size // 2, start + size)
                end = line_end + 1 if line_end >= 0 else start + size
                yield text[start:end]
                start = end


def _require_same_version(server: Client, folder: Path, manifest: Manifest) -> None:
    """Raises `VerificationError` unless the server answers with the version in `folder`.

    Another version would differ on many texts, and none of them would say why.
    """
    served = server.model.manifest() if "info" in server.signatures() else None
    if served == (manifest if "info" in manifest.signatures else None):
        return
    for number, other in (retired(folder.parent) | versions(folder.parent)).items():
        with suppress(InputError):
            if Manifest.read(other) == served:
                raise VerificationError(
                    f"The server answers with version {number} of {folder.parent}, and not with "
                    f"{folder.name}. Wait until it has loaded {folder.name}, or verify {other}."
                )
    what = f"another export, of {served.source.used}" if served else "another model"
    raise VerificationError(
        f"The server answers with {what}, and not with {folder}. Deploy this version, or check "
        "the address. `tfexport compare` shows how the two differ."
    )


def _symptom(folder: Path, manifest: Manifest, changed: list[str]) -> str:
    """Returns a new line that says what the damage does to the answers, or else nothing."""
    # A damaged reference cannot tell.
    if any(name.startswith(REFERENCE) for name in changed):
        return ""
    try:
        _check(folder, manifest, corpus=[], server=None, has_gpu=False)
    except VerificationError as error:
        return f"\n{error}"
    except TooOldError:
        pass
    return ""


def _check(
    folder: Path, manifest: Manifest, corpus: list[str], server: Client | None, has_gpu: bool
) -> tuple[Expected, dict[str, float] | None]:
    """Checks a version's answers, on `server` or else in a checking process.

    Returns the stored answers, and a bfloat16 export's distance from them.
    """
    expected = Expected.read(folder)
    is_keras_graph = manifest.match == "keras-graph"
    reference = None
    if expected.pipeline and not is_keras_graph:
        reference = pipeline_reference(expected.pipeline)
    elif corpus:
        reference = installed_reference(manifest, expected)
        if not reference:
            raise InputError(
                "This export reads text with its model's own layer or code, which only that model "
                "can check on new text.",
                "Give --corpus to tfexport export instead.",
            )
    with ExitStack() as stack:
        served: Served
        if server:
            served = server.model.transport
        else:
            step("Loading it as TF-Serving does")
            served = process = stack.enter_context(ServingSubprocess())
            process.start()
            # This refuses an export that is too new. It runs while the child starts, and before
            # the load, which an unknown op would fail.
            checks_of(manifest)
            process.open(folder, allow_mutable_tables=is_keras_graph)
        step(f"Calling {count(len(manifest.signatures), 'signature')}")
        try:
            distance = check_signatures(served, manifest, expected, reference, has_gpu)
        except VerificationError as error:
            if server and not has_gpu and manifest.graph:
                raise VerificationError(f"{error}\n{_GPU_ADVICE}") from error
            raise
        if corpus and reference:
            step(f"Comparing ids on {count(len(corpus), 'text')} of the corpus")
            check_ids(served_encoder(served), corpus, reference(corpus), reference)
    return expected, distance
