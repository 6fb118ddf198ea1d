"""Runs a job on Apache Beam, as two pipelines whose elements are only names.

The first cuts each file into shards, and stages them in the output folder. The second works on the
shards. So one large file spreads over all workers, and no runner has to shuffle any text.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tfexport import extras
from tfexport.data.jobs.job import Job, JobSummary, Progress
from tfexport.data.readers.selection import Notify
from tfexport.errors import InputError, TfexportError, brief

# This folder, inside the output folder, holds the shards' rows and a report on each source.
_STAGED = "_staged"
_POLL_SECONDS = 2


def run(
    job: Job, summary: JobSummary, notify: Notify, progress: Progress, arguments: Sequence[str]
) -> None:
    """Runs the job, and counts its shards in `summary`.

    `arguments` are Beam's own, with `--runner=NAME` first.
    """
    options = _pipeline_options(arguments)
    if pipes := [x.name for x in job.sources if x.size == 0 and x.location.startswith("/dev/")]:
        raise InputError(f"Workers cannot read {pipes[0]}. Save it to a file that they share.")
    # The workers read these rows again, and report any notice then.
    job, _ = job.begin(job.shards(job.reader(lambda _: None)))
    earlier = job.finished_shards()
    # A limit counts across files, so one worker then reads them all.
    sources = [None] if job.selection.limit else list(range(len(job.sources)))
    _map_on_beam(options, "stage", partial(_stage, job, earlier), sources)
    sizes: dict[str, int] = {}
    for source in sources:
        report = job.folder.read_json(f"{_STAGED}/{source}.json")
        if report["error"]:
            raise InputError(report["error"])
        sizes |= report["sizes"]
        for notice in report["notices"]:
            notify(notice)

    def watch() -> None:
        while not ended.wait(_POLL_SECONDS):
            done = sum(sizes.get(name, 0) for name in job.finished_shards())
            progress(done, done / sum(sizes.values()))

    ended = threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    try:
        _map_on_beam(options, "work", partial(_work, job), sorted(sizes.keys() - earlier))
    finally:
        ended.set()
    if missing := sizes.keys() - job.finished_shards():
        raise TfexportError(
            f"The workers left no {min(missing)} in {job.folder.name}. Give --out a path that they "
            "share with this machine."
        )
    for name in sorted(sizes):
        summary.add(job.receipt(name), is_resumed=name in earlier)
    progress(summary.rows, 1)
    job.folder.remove(_STAGED)


def _stage(job: Job, finished: set[str], source: int | None) -> None:
    """Stores the unfinished shards of the source at this index, or with None of all sources."""
    from tfexport.data.jobs import staging

    report: dict[str, Any] = {"sizes": {}, "notices": [], "error": None}
    try:
        for shard in job.shards(job.reader(report["notices"].append, source)):
            report["sizes"][shard.name] = len(shard.rows)
            if shard.name in finished:
                job.checked_receipt(shard)
            else:
                write_to = partial(Path.write_bytes, data=staging.pack_shard(shard))
                job.folder.write(f"{_STAGED}/{shard.name}.msgpack", write_to)
    except InputError as error:
        # A runner would only try again, and then wrap the message in its own.
        report["error"] = str(error)
    job.folder.write_json(f"{_STAGED}/{source}.json", report)


def _work(job: Job, name: str) -> None:
    """Writes a staged shard's records. A runner may repeat this after it has lost a worker."""
    from tfexport.data.jobs import staging

    if not job.folder.has(f"{name}.{job.format}"):
        shard = staging.unpack_shard(job.folder.read(f"{_STAGED}/{name}.msgpack"))
        job.write(shard, job.records(shard))


def _pipeline_options(arguments: Sequence[str]) -> Any:
    """Returns Beam's `PipelineOptions`, and refuses an option that Beam would ignore."""
    for package in ("apache_beam", "msgpack"):
        extras.require(package, "beam", "--runner")
    from apache_beam.options.pipeline_options import PipelineOptions
    from apache_beam.runners.runner import create_runner

    arguments = list(arguments)
    command_line = " ".join(arguments).lower()
    if arguments[0].lower() in ("--runner=dask", "--runner=daskrunner"):
        # Beam knows this one only by its whole name.
        arguments[0] = "--runner=apache_beam.runners.dask.dask_runner.DaskRunner"
    if "DaskRunner" in arguments[0] and "--dask_npartitions" not in command_line:
        # By default, it gives the first 128 shards to one worker.
        arguments.insert(1, "--dask_partition_size=1")
    try:
        # This imports the runner, whose options Beam knows only from then on.
        create_runner(arguments[0].partition("=")[2])
        options = PipelineOptions(arguments)
        known = options.get_all_options()
    except (ValueError, ImportError, SystemExit) as error:
        raise InputError(f"Beam cannot use these options: {brief(error)} Correct them.") from error
    all_options = options.get_all_options(retain_unknown_options=True)
    if unknown := sorted(all_options.keys() - known.keys()):
        # Flink and Spark name their options only once their job server runs.
        if any(name in arguments[0].lower() for name in ("flink", "spark", "portable")):
            return options
        raise InputError(f"Neither tfexport nor Beam has the option --{unknown[0]}. See --help.")
    return options


def _map_on_beam(
    options: Any, label: str, function: Callable[[Any], None], items: list[Any]
) -> None:
    """Runs a pipeline that calls `function` on each item, and waits for its end."""
    import apache_beam as beam

    if not items:
        return
    pipeline = beam.Pipeline(options=options)
    _ = pipeline | beam.Create(items) | label >> beam.Map(function)
    try:
        state = pipeline.run().wait_until_finish()
    except TfexportError:
        raise
    except Exception as error:
        raise TfexportError(
            f"The Beam job failed: {brief(error)} Run the same command to go on from there."
        ) from error
    if state not in (None, "DONE"):
        raise TfexportError(f"The Beam job ended as {state}. Run the same command to go on.")
