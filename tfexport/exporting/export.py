"""`tfexport.export`: build a version, verify it, and only then publish it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tfexport.errors import InputError
from tfexport.exporting.verification.serving_subprocess import ServingSubprocess
from tfexport.exporting.verification.verify import PathLike, Report, read_corpus
from tfexport.format import versions
from tfexport.format.limits import DEFAULT_MAX_TEXT_BYTES
from tfexport.format.options import (
    DEFAULT_MAX_NEW_TOKENS,
    Cache,
    DType,
    ExportOptions,
    Graph,
    Hub,
    Match,
    NoAnswer,
    SpecialTokensMode,
)
from tfexport.format.signatures import INPUTS, with_companions
from tfexport.progress import log, step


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
    max_model_tokens: int | None = None,
    max_reply_values: int | None = None,
    require_compatible: bool = False,
    labels: Sequence[str] | None = None,
    no_answer: NoAnswer = "auto",
    dtype: DType = "float32",
    speculation: bool = True,
    signatures: Sequence[str] | None = None,
    backbone_only: bool = False,
    ignore_remote_code: bool = False,
    allow_breaking: bool = False,
    corpus: PathLike | Iterable[PathLike] = (),
    column: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    context_window: int | None = None,
    chat_template: PathLike | None = None,
) -> Report:
    """Write `source` as the next version under `out`, as `tfexport export` does.

    `source` and `teacher` are each a name, a path, or a KerasHub task, preprocessor or tokenizer.
    `source` may also be any `keras.Model`, whose text comes in through `preprocessor`: one of
    those, an export's folder, or a `TextVectorization`. `chat_template` is a Jinja file. Nothing is
    published unless it passes verification.

    Each `corpus` is a dataset of your own texts, read by `column`, `encoding` and `delimiter`. The
    ids of all are checked, and the answers to a sample. None of them is stored.
    """
    options = ExportOptions.among(locals())
    if unknown := [name for name in signatures or () if name not in INPUTS]:
        raise InputError(f"There is no signature {unknown[0]!r}. Choose among {', '.join(INPUTS)}.")
    has_teacher = teacher is not None or teacher_match
    if has_teacher and cache == "track":
        raise InputError("cache 'track' exports no align, so it takes no teacher. Leave one out.")
    if has_teacher and signatures and "align" not in with_companions(signatures):
        raise InputError("A teacher is for align. Add that to --signatures, or leave it out.")
    base = Path(out).expanduser()
    texts = read_corpus(corpus, column, encoding, delimiter, max_text_bytes)

    # The checking process starts now, to import TensorFlow while we build.
    with versions.staging(base, model_version) as folder, ServingSubprocess() as served:
        step("Starting TensorFlow")
        from tfexport.exporting.breaking_changes import changes_since_last, require_allowed
        from tfexport.exporting.building import build, writing
        from tfexport.exporting.plan import ExportPlan
        from tfexport.sources.chat import read_chat_template
        from tfexport.sources.opening import open_source

        template = (
            None if chat_template is None else read_chat_template(Path(chat_template).expanduser())
        )
        opened = open_source(
            source, hub, options.with_model, revision, preprocessor, ignore_remote_code
        )
        opened.chat_template = template
        if teacher is not None:
            teacher = open_source(teacher, hub, ignore_remote_code=ignore_remote_code)
        plan = ExportPlan(opened, options, teacher, texts)
        manifest, warnings = build(plan, folder, served)
        changes = changes_since_last(base, folder, manifest, plan.bundle.tokenizer.reference)
        require_allowed(changes, options)
        warnings += [change.text for change in changes]
        with writing():
            manifest.write(folder)
            path = versions.publish(folder, base, model_version)
    for warning in warnings:
        log.warning("%s", warning)
    distance = (manifest.verification or {}).get("distance")
    return Report(path, manifest, len(plan.reference_ids) + len(texts), None, warnings, distance)
