"""Builds a version in a folder, and checks it against the references."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfexport.errors import TfexportError, VerificationError, brief
from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.base import SignatureBuilder, builders_of
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.tokenize import other_matches
from tfexport.exporting.verification.serving_subprocess import ServingSubprocess
from tfexport.exporting.verification.verify import check_signatures
from tfexport.exporting.writer import write_saved_model
from tfexport.format.manifest import Manifest, checksums
from tfexport.format.manifest_sections import (
    CorpusCheck,
    ExportLimits,
    ModelReferenceInfo,
    RowMemory,
    VerificationInfo,
)
from tfexport.format.signatures import SIGNATURES
from tfexport.ops.buffers import return_freed_memory
from tfexport.progress import count, step
from tfexport.sources.references.expected import Expected
from tfexport.version import VERSION

# The manifest records the installed version of each of these.
_LIBRARIES = (
    *("tensorflow", "tensorflow-text", "keras", "keras-hub"),
    *("tokenizers", "sentencepiece", "transformers"),
)
# Below this size, the checking process loads the weights while a reference holds them too.
_FEW_PARAMETERS = 250_000_000


def build(plan: ExportPlan, folder: Path, served: ServingSubprocess) -> tuple[Manifest, list[str]]:
    """Writes a version into `folder`, and verifies it in the checking process `served`.

    Returns the version's final manifest, and the warnings that the user must be shown.
    """
    builders = builders_of(plan)
    is_small = plan.bundle.parameters < _FEW_PARAMETERS
    if is_small:
        served.start()
    with writing():
        exported = [builder for builder in builders if builder.exported_signatures()]
        widened_bytes = write_saved_model(folder, plan, exported)
        manifest = replace(_manifest(plan, builders), widened_bytes=widened_bytes)
        manifest.write(folder)

    def load() -> list[str]:
        return served.open(folder, allow_mutable_tables=plan.options.cache == "track")

    # This thread is not joined. After a failure it may be waiting for the checking process, and
    # that wait ends only when our caller ends the process.
    background = ThreadPoolExecutor(1)
    try:
        loading = background.submit(load) if is_small else None
        expected = _record_references(plan, builders)
        if not loading:
            return_freed_memory()
            # It starts on this thread, so that our caller is sure to end it.
            served.start()
            loading = background.submit(load)
        step("Loading it as TF-Serving does")
        stored = expected.without(plan.private_texts)
        verification = _verification(plan, stored)
        user_warnings = [
            *plan.bundle.user_warnings,
            *(text for builder in builders for text in builder.user_warnings()),
        ]
        with writing():
            stored.write(folder)
        return_freed_memory()
        files = checksums(folder)
        ops = loading.result()
        step(f"Verifying {count(len(manifest.signatures), 'signature')}")
        reference = plan.bundle.tokenizer.reference
        distance = check_signatures(served, manifest, expected, reference)
        for builder in builders:
            builder.check_at_export(CheckRun(served, manifest, expected))
    except VerificationError as error:
        raise VerificationError(f"{error}\nNothing was published.") from error
    finally:
        background.shutdown(wait=False)
    verification = replace(verification, distance=distance)
    verified = replace(manifest, ops=ops, files=files, verification=verification)
    return verified, user_warnings


def _record_references(plan: ExportPlan, builders: Sequence[SignatureBuilder]) -> Expected:
    """Runs the references, and returns the answers that the export must give."""
    step("Running the references")
    expected = Expected()
    model = plan.bundle.model
    if model:
        for builder in builders:
            builder.prepare()
        plan.network.release()
    # With no model this is None, which no builder then reads.
    forward: Any
    with model.reference.open(plan.bundle.model_template) if model else nullcontext() as forward:
        for builder in builders:
            builder.record_expected(expected, forward)
    for builder in builders:
        builder.record_without_model(expected)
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


def _manifest(plan: ExportPlan, builders: Sequence[SignatureBuilder]) -> Manifest:
    """Returns the manifest as it is before verification, with no ops or checksums yet."""
    sections: dict[str, Any] = dict.fromkeys(("tokenizer", "teacher", "model", "chat"))
    if plan.bundle.model:
        sections["graph"] = plan.network.graph_info(plan.bundle.model_template)
        generation = plan.bundle.generation
        prompt_window = generation.prompt.length if generation else 0
        tokens = max(plan.bundle.model_template.length, prompt_window)
        cache, activations = plan.network.row_memory(tokens)
        sections["full_row"] = RowMemory(tokens, cache, activations)
        sections["left_out"] = dict.fromkeys(
            plan.bundle.model.left_out, "--backbone-only was given"
        )
    # Where two builders give the same field, the earlier one wins.
    for builder in reversed(builders):
        sections |= builder.manifest_fields()
    return Manifest(
        name=plan.bundle.source.name,
        source=plan.bundle.source.origin,
        match=plan.bundle.tokenizer.match,
        special_tokens=plan.options.special_tokens,
        limits=ExportLimits(**asdict(plan.limits), sequence_length=plan.bundle.template.length),
        signatures=sorted(
            [
                "serving_default",
                *(name for builder in builders for name in builder.exported_signatures()),
            ]
        ),
        default_signature=builders[0].signatures[0],
        libraries={"tfexport": VERSION} | {name: version(name) for name in _LIBRARIES},
        **sections,
    )


@contextmanager
def writing() -> Iterator[None]:
    """Turns a failure to write the export's files into a `TfexportError`."""
    try:
        yield
    except (OSError, tf.errors.OpError) as error:
        raise TfexportError(
            f"Writing the export failed: {brief(error)}. Nothing was published.",
            "Check the free disk space.",
        ) from error
