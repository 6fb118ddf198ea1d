"""`tfexport.export`: build a version, verify it, and only then publish it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tfexport.contract import versions
from tfexport.contract.limits import DEFAULT_MAX_TEXT_BYTES
from tfexport.contract.manifest import Manifest
from tfexport.errors import InputError, TfexportError
from tfexport.options import (
    DEFAULT_MAX_NEW_TOKENS,
    Cache,
    ExportOptions,
    Graph,
    Hub,
    Match,
    SpecialTokensMode,
)
from tfexport.progress import log, step
from tfexport.references.expected import Expected
from tfexport.references.parity import comparison, differing
from tfexport.references.pipelines import Encode
from tfexport.verification.runner import PathLike, Report
from tfexport.verification.serving_subprocess import ServingSubprocess


def export(
    source: Any,
    out: PathLike,
    *,
    match: Match | None = None,
    teacher: Any = None,
    teacher_match: Match | None = None,
    tokenizer_only: bool = False,
    cache: Cache = "strip",
    special_tokens: SpecialTokensMode = "parse",
    sequence_length: int | None = None,
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
    max_text_bytes: int = DEFAULT_MAX_TEXT_BYTES,
    hub: Hub = "auto",
    model_version: int | None = None,
    max_rows: int | None = None,
    max_request_bytes: int | None = None,
    max_output_elements: int | None = None,
    new_token_limit: int | None = None,
    revision: str | None = None,
    graph: Graph = "auto",
    preprocessor: Any = None,
) -> Report:
    """Write `source` as the next version under `out`, as `tfexport export` does.

    `source` and `teacher` are each a name, a path, or a KerasHub task, preprocessor or tokenizer.
    `source` may also be any `keras.Model`, whose text comes in through `preprocessor`: one of
    those, or a `TextVectorization`. Nothing is published unless it passes verification.
    """
    options = ExportOptions.among(locals())
    if cache == "track" and (teacher is not None or teacher_match):
        raise InputError("cache 'track' exports no align, so it takes no teacher. Leave one out.")
    base = Path(out).expanduser()

    # The checking process starts now, to import TensorFlow while we build.
    with versions.staging(base, model_version) as folder, ServingSubprocess() as served:
        step("Starting TensorFlow")
        from tfexport.exporting.building import build, writing
        from tfexport.loaders.opening import open_source
        from tfexport.tasks.plan import ExportPlan

        opened = open_source(source, hub, options.with_model, revision, preprocessor)
        plan = ExportPlan(opened, options, None if teacher is None else open_source(teacher, hub))
        manifest, warnings = build(plan, folder, served)
        if change := _change_since_last(base, manifest, plan.bundle.tokenizer.reference):
            warnings.append(change)
        with writing():
            manifest.write(folder)
            path = versions.publish(folder, base, model_version)
    for warning in warnings:
        log.warning("%s", warning)
    return Report(path, manifest, len(plan.reference_ids), warnings=warnings)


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
