"""`tfexport.export` builds a version, verifies it, and only then publishes it."""

from collections.abc import Callable
from inspect import signature
from typing import Any, Concatenate, ParamSpec

from tfexport.exporting.verification.serving_subprocess import ServingSubprocess
from tfexport.exporting.verification.verify import Report, read_corpus
from tfexport.files import user_path
from tfexport.format import versions
from tfexport.format.export_options import ExportOptions, PathLike
from tfexport.progress import log, step

Keywords = ParamSpec("Keywords")


def _with_keywords_of(
    options: Callable[Keywords, object],
) -> Callable[[Callable[..., Report]], Callable[Concatenate[Any, PathLike, Keywords], Report]]:
    """Shows `help()` and type checkers the fields of `options` in the place of `**keywords`."""

    def decorate(function: Any) -> Any:
        source, out, _ = signature(function).parameters.values()
        fields = signature(options).parameters.values()
        # Each field is `Annotated`, and `__origin__` is the type alone.
        keywords = [field.replace(annotation=field.annotation.__origin__) for field in fields]
        function.__signature__ = signature(function).replace(parameters=[source, out, *keywords])
        return function

    return decorate


@_with_keywords_of(ExportOptions)
def export(source: Any, out: PathLike, **keywords: Any) -> Report:
    """Writes `source` as the next version under `out`, as `tfexport export` does.

    `source` and `teacher` are each a name, a path, or a KerasHub task, preprocessor or tokenizer.
    `source` may also be any `keras.Model`, whose text comes in through `preprocessor`: one of
    those, an export's folder, or a `TextVectorization`. Or it is a model of Transformers, PEFT or
    sentence-transformers, whose `preprocessor` is by default the tokenizer that it was loaded with.
    `chat_template` is a Jinja file. Nothing is published unless it passes verification.

    Each `corpus` is a dataset of your own texts, read by `column`, `encoding` and `delimiter`. The
    ids of all are checked, and the answers to a sample. None of them is stored.
    """
    options = ExportOptions(**keywords)
    base = user_path(out)
    texts = read_corpus(
        options.corpus or (),
        options.column,
        options.encoding,
        options.delimiter,
        options.max_text_bytes,
    )

    with versions.staging(base, options.model_version) as folder, ServingSubprocess() as served:
        step("Starting TensorFlow")
        from tfexport.exporting.breaking_changes import changes_since_last, require_allowed
        from tfexport.exporting.building import build, writing
        from tfexport.exporting.plan import plan_export

        plan = plan_export(source, options, texts)
        manifest, warnings = build(plan, folder, served)
        changes = changes_since_last(base, folder, manifest, plan.bundle.tokenizer.reference)
        require_allowed(changes, options)
        warnings += [change.text for change in changes]
        with writing():
            manifest.write(folder)
            path = versions.publish(folder, base, options.model_version)
    for warning in warnings:
        log.warning("%s", warning)
    assert manifest.verification
    texts_compared = len(plan.reference_ids) + len(texts)
    return Report(path, manifest, texts_compared, None, warnings, manifest.verification.distance)
