"""Runs a job in this process. One shard is read and one is written while a third is worked on."""

from concurrent.futures import Future, ThreadPoolExecutor

from tfexport.data.jobs.job import Job, JobSummary, Progress
from tfexport.data.readers.selection import Notify


def run(job: Job, summary: JobSummary, notify: Notify, progress: Progress) -> None:
    reading = job.reading(notify)
    job, shards = job.begun(job.shards(reading))
    finished, done = job.finished(), 0
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        coming, writing = reader.submit(next, shards, None), list[Future]()
        while shard := coming.result():
            share = reading.share_done(done := done + len(shard.rows))
            coming = reader.submit(next, shards, None)
            records = None if shard.name in finished else job.records(shard)
            if writing:
                summary.add(writing.pop().result())
            if records is None:
                summary.add(job.checked_receipt(shard), is_resumed=True)
            else:
                writing.append(writer.submit(job.write, shard, records))
            progress(done, share)
        if writing:
            summary.add(writing.pop().result())
