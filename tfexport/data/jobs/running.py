"""Sets a job up, and hands it to a runner."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tfexport.data.jobs import beam_runner, local_runner
from tfexport.data.jobs.apply import SignatureWork
from tfexport.data.jobs.apply_methods import METHODS, MethodWork
from tfexport.data.jobs.folder import OutputFolder
from tfexport.data.jobs.job import Job, JobSummary, Progress, Work
from tfexport.data.jobs.job_model import JobModel
from tfexport.data.readers.selection import Selection
from tfexport.data.readers.sources import DataSource, sources_of
from tfexport.errors import InputError
from tfexport.files import file_system
from tfexport.progress import log

# A summary keeps only this many notices, since a corpus of many files may have one for each.
_MAX_NOTICES = 50


def work_named(
    target: JobModel,
    name: str,
    values: Mapping[str, Any],
    columns: Mapping[str, str],
    chat: Mapping[str, Any] | None,
    out: str,
) -> Work:
    """Returns what `tfexport apply` does under this name: a method of `Client`, or a signature."""
    manifest = target.pinned.find_manifest()
    default = manifest.default_signature if manifest else "tokenize"
    # These have inputs or outputs that are known only under their own names.
    if name == "serving_default" and default in ("predict", "answer", "tag", "fill_mask"):
        name = default
    # A stored job may have begun with the bare signature, and its records must all be alike.
    stored_job = OutputFolder(out).stored_job() or {}
    began_with_signature = stored_job.get("signature") == name
    if name in METHODS and chat is None and not began_with_signature:
        return MethodWork(target, name, values, columns)
    return SignatureWork(target, name, values, columns, chat)


def run(
    work: Work,
    datasets: Sequence[str],
    selection: Selection,
    out: str,
    format: str = "parquet",
    keep: Sequence[str] = (),
    shard_rows: int | None = None,
    beam_arguments: Sequence[str] = (),
    progress: Progress = lambda done, share: None,
) -> JobSummary:
    """Does the work on the datasets' rows, and writes the records to the folder `out`.

    A job that has begun there goes on where it stopped. It runs on Beam if there are
    `beam_arguments`, and otherwise in this process.
    """
    summary = JobSummary()
    folder = OutputFolder(out)
    keep = tuple(dict.fromkeys(keep))

    def notify(message: str) -> None:
        log.warning("%s", message)
        if len(summary.notices) < _MAX_NOTICES:
            summary.notices.append(message)

    selection = work.selection(selection)
    selection = replace(selection, others=(*selection.others, *keep))
    stored_job = folder.stored_job() or {}
    stored_files = stored_job.get("files and sizes", [])

    def sources_named(name: str) -> list[DataSource]:
        # A stored job may have read a folder through `datasets`, and goes on with the same rows.
        if [name, None] in stored_files:
            files, path = file_system(name)
            if files.isdir(path):
                return [DataSource(name, path, None)]
        return sources_of(name, selection, notify)

    sources_by_location = {}
    for name in datasets:
        for source in sources_named(name):
            # A job that is run again must not find its own records among its input.
            if not (source.size and folder.holds(source.location)):
                sources_by_location[source.location] = source
    sources = list(sources_by_location.values())
    if not sources:
        raise InputError(f"{out} holds the dataset. Give --out another folder.")
    # A job that has begun keeps the size of its shards.
    shard_rows = shard_rows or stored_job.get("shard rows") or work.shard_rows
    job = Job(work, sources, selection, folder, format, keep, shard_rows)
    try:
        if beam_arguments:
            beam_runner.run(job, summary, notify, progress, beam_arguments)
        else:
            local_runner.run(job, summary, notify, progress)
    except BaseException:
        folder.release()
        raise
    folder.remove_scratch()
    return summary
