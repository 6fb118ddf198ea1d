"""`tfexport.export`: build a version, verify it, and only then publish it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfexport.archive import versions
from tfexport.archive.manifest import Manifest, checksums
from tfexport.checks.expected import Expected
from tfexport.checks.parity import comparison, differing
from tfexport.checks.references import Encode
from tfexport.checks.stock import StockProcess
from tfexport.errors import InputError, TfexportError, VerificationError, brief
from tfexport.limits import DEFAULT_MAX_TEXT_BYTES
from tfexport.options import (
    DEFAULT_MAX_NEW_TOKENS,
    Cache,
    ExportOptions,
    Hub,
    Match,
    SpecialTokens,
)
from tfexport.progress import count, log, step
from tfexport.verification import PathLike, Report, check_signatures

if TYPE_CHECKING:
    from tfexport.archive.blueprint import Blueprint


def export(
    source: Any,
    out: PathLike,
    *,
    match: Match | None = None,
    teacher: Any = None,
    teacher_match: Match | None = None,
    tokenizer_only: bool = False,
    cache: Cache = "strip",
    special_tokens: SpecialTokens = "parse",
    sequence_length: int | None = None,
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
    max_text_bytes: int = DEFAULT_MAX_TEXT_BYTES,
    hub: Hub = "auto",
    model_version: int | None = None,
    max_rows: int | None = None,
    max_request_bytes: int | None = None,
    max_output_elements: int | None = None,
    new_token_limit: int | None = None,
) -> Report:
    """Write `source` as the next version under `out`, as `tfexport export` does.

    `source` and `teacher` are each a name, a path, or a KerasHub task, preprocessor or tokenizer.
    Nothing is published unless it passes verification.
    """
    options = ExportOptions(
        match=match,
        cache=cache,
        special_tokens=special_tokens,
        teacher_match=teacher_match,
        tokenizer_only=tokenizer_only,
        sequence_length=sequence_length,
        max_new_tokens=max_new_tokens,
        max_text_bytes=max_text_bytes,
        hub=hub,
        model_version=model_version,
        max_rows=max_rows,
        max_request_bytes=max_request_bytes,
        max_output_elements=max_output_elements,
        new_token_limit=new_token_limit,
    )
    if cache == "track" and (teacher is not None or teacher_match):
        raise InputError("cache 'track' exports no align, so it takes no teacher. Leave one out.")
    base = Path(out).expanduser()

    # The checking process starts now, to import TensorFlow while we build.
    with versions.staging(base, model_version) as folder, StockProcess() as served:
        manifest, expected, reference, warnings = _build(source, teacher, options, folder)
        # The checking process loads the weights again, so ours must go first.
        gc.collect()
        manifest = _verified(served, folder, manifest, expected, reference)
        if change := _change_since_last(base, manifest, reference):
            warnings.append(change)
        with _writing():
            manifest.write(folder)
            path = versions.publish(folder, base, model_version)
    for warning in warnings:
        log.warning("%s", warning)
    return Report(path, manifest, len(expected.texts), warnings=warnings)


def _build(
    source: Any, teacher: Any, options: ExportOptions, folder: Path
) -> tuple[Manifest, Expected, Encode, list[str]]:
    step("Starting TensorFlow")
    import tensorflow as tf

    from tfexport.archive.blueprint import Blueprint
    from tfexport.archive.builder import build
    from tfexport.checks import recording
    from tfexport.sources.opening import open_source

    opened = open_source(source, options.hub, options.with_model)
    plan = Blueprint(
        opened, None if teacher is None else open_source(teacher, options.hub), options
    )
    step("Running the references")
    expected, reference = recording.record(plan)
    result = {
        "texts": len(expected.texts),
        "prompts": len(expected.continuations),
        "embeddings": len(expected.encoder.get("texts", ())),
        "other_matches_differ_on": recording.disagreements(plan, expected),
    }
    with _writing(tf.errors.OpError):
        manifest = replace(build(plan, folder), verification={"passed": False} | result)
        expected.write(folder)
        manifest.write(folder)
    cautions = _cautions(plan) + (plan.encoding.cautions if plan.encoding else [])
    return manifest, expected, reference, cautions


@contextmanager
def _writing(*others: type[Exception]) -> Iterator[None]:
    failures: tuple[type[Exception], ...] = (OSError, *others)
    try:
        yield
    except failures as error:
        raise TfexportError(
            f"Writing the export failed: {brief(error)}. Nothing was published. Check the free "
            "disk space."
        ) from error


def _cautions(plan: "Blueprint") -> list[str]:
    if not plan.student:
        return [
            "This export keeps KerasHub's own graph. Its cache grows with every new word for as "
            "long as the server runs, and it loses or forges text at ६, Ĵ and NUL."
        ]
    source, pipeline = plan.source, plan.student.pipeline
    if source.may_be_tuned and source.has_model and not pipeline.is_keras_graph:
        return [
            "If this model was fine-tuned in KerasHub, fit() saw the tf-data tokenization, and "
            f"this export has {plan.student.match}. Use --match tf-data to serve what it saw."
        ]
    return []


def _verified(
    served: StockProcess, folder: Path, manifest: Manifest, expected: Expected, reference: Encode
) -> Manifest:
    try:
        step("Loading it as TF-Serving does")
        ops = served.open(folder, allow_mutable_tables=manifest.match == "keras-graph")
        step(f"Verifying {count(len(manifest.signatures), 'signature')}")
        check_signatures(served, manifest, expected, reference)
    except VerificationError as error:
        raise VerificationError(f"{error}\nNothing was published.") from error
    result = (manifest.verification or {}) | {"passed": True}
    return replace(manifest, ops=ops, files=checksums(folder), verification=result)


def _change_since_last(base: Path, manifest: Manifest, reference: Encode) -> str | None:
    # The last version may be someone else's SavedModel, or there may be none.
    with suppress(TfexportError):
        last = versions.find_version(base)
        before, stored = Manifest.read(last), Expected.read(last)
        opening = f"This version tokenizes differently from version {last.name}"
        closing = "Ids that clients stored or compute themselves will no longer fit."
        now = reference(stored.texts)
        if wrong := differing(stored.texts, now, stored.ids):
            i = wrong[0]
            shown = comparison(stored.texts[i], before=stored.ids[i], now=now[i])
            return f"{opening}, on {len(wrong)} of {len(now)} hard texts. {closing}\n{shown}"
        prints = {found.tokenizer.get("fingerprint") for found in (before, manifest)}
        if len(prints - {None}) > 1:
            return f"{opening}: its vocabulary or merges changed. {closing}"
    return None
