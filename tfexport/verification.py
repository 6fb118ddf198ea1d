"""`tfexport.verify`, and the checks that it shares with every export."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tfexport.archive.manifest import Manifest, checksums
from tfexport.archive.versions import find_version, versions
from tfexport.checks.alignment_checks import AlignmentChecks
from tfexport.checks.drift import find_drift, installed_reference
from tfexport.checks.encoder_checks import EncoderChecks
from tfexport.checks.expected import REFERENCE, Expected
from tfexport.checks.language_checks import LanguageChecks
from tfexport.checks.parity import Served, check_ids, served_encoder
from tfexport.checks.references import Encode, pipeline_reference
from tfexport.checks.stock import StockProcess
from tfexport.checks.texts import corpus_texts
from tfexport.client.address import parse_address
from tfexport.client.api import Client
from tfexport.errors import InputError, VerificationError
from tfexport.progress import count, log, step

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Report:
    """An export that passed. One that fails raises `VerificationError` instead."""

    path: Path
    manifest: Manifest
    # How many texts gave the reference's ids.
    texts: int
    # How the installed libraries now differ from the ones that made the export, if they do.
    drift: str | None = None
    warnings: list[str] = field(default_factory=list)


def check_signatures(
    served: Served, manifest: Manifest, expected: Expected, reference: Encode | None
) -> None:
    suites: list[object] = [LanguageChecks(served, manifest, expected)] if manifest.model else []
    suites += [EncoderChecks(served, manifest, expected)] if manifest.encoder else []
    suites.append(AlignmentChecks(served, manifest, expected, reference))
    # A difference in ids explains every other, so it goes first.
    for name in sorted(manifest.signatures, key=lambda name: name != "tokenize"):
        next(getattr(suite, name) for suite in suites if hasattr(suite, name))()


def verify(
    out: PathLike,
    corpus: PathLike | Iterable[PathLike] = (),
    server: str | Client | None = None,
) -> Report:
    """Check the newest version under `out`, or the version `out`, against its stored reference.

    Each `corpus` file is text on which to compare ids too. With `server`, an address or a
    `Client`, the checks run against that live server. Without, they need no network.
    """
    if isinstance(server, str):
        with Client(parse_address(server).text, timeout=300) as client:
            return verify(out, corpus, client)
    base = Path(out).expanduser()
    folder = find_version(base)
    if server and server.version is not None and folder != base:
        if server.version not in (known := versions(base)):
            raise InputError(f"{base} has no version {server.version} to compare the server with.")
        folder = known[server.version]
    manifest = Manifest.read(folder)
    files = [corpus] if isinstance(corpus, str | os.PathLike) else list(corpus)
    limit = manifest.limits["max_text_bytes"]
    texts = [text for file in files for text in corpus_texts(Path(file), limit)]

    step(f"Checking the files of {folder}")
    found = checksums(folder)
    if changed := [name for name, digest in manifest.files.items() if found.get(name) != digest]:
        raise VerificationError(
            f"{folder} is damaged: {', '.join(changed)} changed or went missing since the export. "
            f"Restore it, or export again.{_symptom(folder, manifest, changed)}"
        )
    if "saved_model.pb" not in manifest.files:
        raise VerificationError(f"The manifest of {folder} lists no checksums. Export it again.")
    warnings = []
    if added := sorted(found.keys() - manifest.files.keys()):
        warnings.append(f"{', '.join(added)} did not come with the export, and is not checked.")
        log.warning("%s", *warnings)
    expected = _check(folder, manifest, texts, server)
    step("Comparing the installed libraries with the stored reference")
    if drift := find_drift(manifest, expected):
        log.warning("%s", drift)
    return Report(folder, manifest, len(expected.texts) + len(texts), drift, warnings)


def _symptom(folder: Path, manifest: Manifest, changed: list[str]) -> str:
    """What the damage does to the answers, if the reference is still there to tell."""
    try:
        if not any(name.startswith(REFERENCE) for name in changed):
            _check(folder, manifest, [], None)
    except VerificationError as error:
        return f"\n{error}"
    return ""


def _check(folder: Path, manifest: Manifest, corpus: list[str], server: Client | None) -> Expected:
    expected = Expected.read(folder)
    is_raw_graph = manifest.match == "keras-graph"
    reference = None
    if expected.pipeline and not is_raw_graph:
        reference = pipeline_reference(expected.pipeline)
    elif corpus and not (reference := installed_reference(manifest, expected)):
        raise InputError(
            "This export keeps the graph of a custom tokenizer class, which only that class can "
            "check on new text. Leave out --corpus."
        )
    with ExitStack() as stack:
        served: Served
        if server:
            served = server._transport
        else:
            step("Loading it as TF-Serving does")
            served = process = stack.enter_context(StockProcess())
            process.open(folder, allow_mutable_tables=is_raw_graph)
        step(f"Calling {count(len(manifest.signatures), 'signature')}")
        check_signatures(served, manifest, expected, reference)
        if corpus and reference:
            step(f"Comparing ids on {count(len(corpus), 'text')} of the corpus")
            check_ids(served_encoder(served), corpus, reference(corpus), reference)
    return expected
