"""Builds a version in a folder, and checks it against the references."""

import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfexport.errors import InputError, TfexportError, VerificationError, brief
from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.base import Task, tasks_of
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.tokenize import other_matches
from tfexport.exporting.verification.serving_subprocess import ServingSubprocess
from tfexport.exporting.verification.verify import check_signatures
from tfexport.exporting.writer import write_saved_model
from tfexport.format.manifest import Manifest, checksums
from tfexport.format.manifest_sections import (
    CorpusCheck,
    ExportLimits,
    GraphInfo,
    ModelReferenceInfo,
    RowMemory,
    SourceInfo,
    VerificationInfo,
)
from tfexport.format.signatures import SIGNATURES
from tfexport.ops.buffers import return_freed_memory
from tfexport.progress import count, step
from tfexport.sources.references.expected import Expected
from tfexport.version import VERSION

_LIBRARIES = (
    *("tensorflow", "tensorflow-text", "keras", "keras-hub"),
    *("tokenizers", "sentencepiece", "transformers"),
)
# Up to this size, the checking process loads the weights while a reference holds them too.
_FEW_PARAMETERS = 250_000_000


def build(plan: ExportPlan, folder: Path, served: ServingSubprocess) -> tuple[Manifest, list[str]]:
    """The manifest of the verified version, and what the user must be told."""
    tasks = tasks_of(plan)
    _require_room(folder, plan.weight_bytes)
    with writing():
        write_saved_model(folder, plan, [task for task in tasks if task.offered()])
        (loaded := _manifest(plan, tasks)).write(folder)

    def load() -> list[str]:
        return served.open(folder, allow_mutable_tables=plan.options.cache == "track")

    # Not waited for on the way out: after a failure, ending the child ends what waits for it.
    beside = ThreadPoolExecutor(1)
    try:
        loading = beside.submit(load) if plan.bundle.parameters < _FEW_PARAMETERS else None
        expected = _record(plan, tasks)
        stored = expected.without(plan.private_texts)
        result = _verification(plan, stored)
        cautions = [
            *plan.bundle.source.cautions,
            *(text for task in tasks for text in task.cautions()),
        ]
        with writing():
            stored.write(folder)
        files = checksums(folder) if loading else None
        if not loading:
            return_freed_memory()
        step("Loading it as TF-Serving does")
        ops = loading.result() if loading else load()
        summing = beside.submit(lambda: files or checksums(folder))
        step(f"Verifying {count(len(loaded.signatures), 'signature')}")
        reference = plan.bundle.tokenizer.reference
        distance = check_signatures(served, loaded, expected, reference)
        for task in tasks:
            task.check_live(CheckRun(served, loaded, expected))
    except VerificationError as error:
        raise VerificationError(f"{error}\nNothing was published.") from error
    finally:
        beside.shutdown(wait=False)
    return replace(
        loaded, ops=ops, files=summing.result(), verification=replace(result, distance=distance)
    ), cautions


def _require_room(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise InputError(
            f"The weights take {size / 1e6:,.0f} MB, and the disk that holds "
            f"{folder.parents[1]} has {free / 1e6:,.0f} MB free. Make room, or choose "
            "another folder."
        )


def _record(plan: ExportPlan, tasks: Sequence[Task]) -> Expected:
    step("Running the references")
    expected, model = Expected(), plan.bundle.model
    if model:
        for task in tasks:
            task.prepare()
        plan.network.release()
    forward: Any
    with model.reference.open(plan.bundle.model_template) if model else nullcontext() as forward:
        for task in tasks:
            task.record(expected, forward)
    return expected


def _verification(plan: ExportPlan, expected: Expected) -> VerificationInfo:
    """Returns the manifest's `verification`, for an export that gives the stored answers."""
    model = plan.bundle.model
    has_model = bool(model or plan.bundle.user_model)
    reference = None
    if model:
        reference = ModelReferenceInfo(model.reference.library, model.reference.description)
    return VerificationInfo(
        passed=True,
        corpus=CorpusCheck(len(plan.corpus), len(plan.sample) if has_model else 0),
        texts=len(expected.texts),
        prompts=len(expected.continuations),
        embeddings=len(expected.encoder.get("texts", ())),
        predictions=len(expected.encoder.get("predictions", ())),
        task_cases={
            name: len(cases)
            for name, cases in expected.encoder.items()
            if name in SIGNATURES and name != "neighbours" and plan.wants(name)
        },
        model_reference=reference,
        other_matches_differ_on=other_matches(plan),
    )


def _manifest(plan: ExportPlan, tasks: Sequence[Task]) -> Manifest:
    facts: dict[str, Any] = dict.fromkeys(("tokenizer", "teacher", "model", "chat"))
    if plan.bundle.model:
        facts["graph"] = GraphInfo(**plan.network.facts(plan.bundle.model_template))
        generation = plan.bundle.generation
        tokens = max(
            plan.bundle.model_template.length, generation.prompt.length if generation else 0
        )
        cache, activations = plan.network.row_memory(tokens)
        facts["full_row"] = RowMemory(tokens, cache, activations)
        facts["left_out"] = dict.fromkeys(plan.bundle.model.left_out, "--backbone-only was given")
    for task in reversed(tasks):
        facts |= task.facts()
    return Manifest(
        name=plan.bundle.source.name,
        source=SourceInfo(**plan.bundle.source.origin),  # type: ignore[arg-type]
        match=plan.bundle.tokenizer.match,
        special_tokens=plan.options.special_tokens,
        limits=ExportLimits(**asdict(plan.limits), sequence_length=plan.bundle.template.length),
        signatures=sorted(
            ["serving_default", *(name for task in tasks for name in task.offered())]
        ),
        default_signature=tasks[0].signatures[0],
        libraries={"tfexport": VERSION} | {name: version(name) for name in _LIBRARIES},
        **facts,
    )


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except (OSError, tf.errors.OpError) as error:
        raise TfexportError(
            f"Writing the export failed: {brief(error)}. Nothing was published. Check the free "
            "disk space."
        ) from error
