"""Sets a job up, and hands it to a runner."""

from collections.abc import Sequence
from dataclasses import replace

from tfexport.corpus.selection import Selection
from tfexport.corpus.sources import sources_of
from tfexport.errors import InputError
from tfexport.jobs import cluster, local
from tfexport.jobs.folder import OutputFolder
from tfexport.jobs.job import Job, JobSummary, Progress, Work
from tfexport.progress import log

# A corpus of many files may have a notice for each.
_MOST_NOTICES = 50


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
    found = (source for name in datasets for source in sources_of(name, selection, notify))
    # A job that is run again must not find its own records among its input.
    sources = list(
        {x.location: x for x in found if not (x.size and folder.holds(x.location))}.values()
    )
    if not sources:
        raise InputError(f"{out} holds the dataset. Give --out another folder.")
    job = Job(work, sources, selection, folder, format, keep, shard_rows or work.shard_rows)
    if beam_arguments:
        cluster.run(job, summary, notify, progress, beam_arguments)
    else:
        local.run(job, summary, notify, progress)
    folder.remove()
    return summary
