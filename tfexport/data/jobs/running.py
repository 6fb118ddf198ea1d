"""Sets a job up, and hands it to a runner."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tfexport.data.jobs import cluster, local
from tfexport.data.jobs.apply import Applying
from tfexport.data.jobs.apply_methods import METHODS, Calling
from tfexport.data.jobs.folder import OutputFolder
from tfexport.data.jobs.job import Job, JobSummary, Progress, Work
from tfexport.data.jobs.job_model import JobModel
from tfexport.data.readers.selection import Selection
from tfexport.data.readers.sources import DataSource, sources_of
from tfexport.errors import InputError
from tfexport.files import file_system
from tfexport.progress import log

# A corpus of many files may have a notice for each.
_MOST_NOTICES = 50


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
    if name == "serving_default" and default in ("predict", "answer", "fill_mask"):
        name = default
    # A stored job may have begun with the bare signature, and its records must all be alike.
    is_begun_bare = (OutputFolder(out).stored_job() or {}).get("signature") == name
    if name in METHODS and chat is None and not is_begun_bare:
        return Calling(target, name, values, columns)
    return Applying(target, name, values, columns, chat)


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
    """With `beam_arguments`, on Beam."""
    summary, folder, keep = JobSummary(), OutputFolder(out), tuple(dict.fromkeys(keep))

    def notify(message: str) -> None:
        log.warning("%s", message)
        summary.notices += [message][: _MOST_NOTICES - len(summary.notices)]

    selection = work.selection(selection)
    selection = replace(selection, others=(*selection.others, *keep))
    # A stored job may have read a folder through `datasets`, and goes on with the same rows.
    stored_job = folder.stored_job() or {}
    stored = stored_job.get("files and sizes", [])

    def sources_named(name: str) -> list[DataSource]:
        if [name, None] in stored and (found := file_system(name))[0].isdir(found[1]):
            return [DataSource(name, found[1], None)]
        return sources_of(name, selection, notify)

    found = (source for name in datasets for source in sources_named(name))
    # A job that is run again must not find its own records among its input.
    sources = list(
        {x.location: x for x in found if not (x.size and folder.holds(x.location))}.values()
    )
    if not sources:
        raise InputError(f"{out} holds the dataset. Give --out another folder.")
    # A job that has begun keeps the size of its shards.
    shard_rows = shard_rows or stored_job.get("shard rows") or work.shard_rows
    job = Job(work, sources, selection, folder, format, keep, shard_rows)
    try:
        if beam_arguments:
            cluster.run(job, summary, notify, progress, beam_arguments)
        else:
            local.run(job, summary, notify, progress)
    except BaseException:
        folder.release()
        raise
    folder.remove()
    return summary
