"""Runs a job in this process. One shard is read and one is written while a third is worked on."""

from concurrent.futures import Future, ThreadPoolExecutor

from tfexport.data.jobs.job import Job, JobSummary, Progress, Receipt
from tfexport.data.readers.selection import Notify


def run(job: Job, summary: JobSummary, notify: Notify, progress: Progress) -> None:
    """Runs the job, and counts its shards in `summary`."""
    reader = job.reader(notify)
    job, shards = job.begin(job.shards(reader))
    finished = job.finished_shards()
    rows_done = 0
    with ThreadPoolExecutor(1) as read_thread, ThreadPoolExecutor(1) as write_thread:
        pending_read = read_thread.submit(next, shards, None)
        pending_write: Future[Receipt] | None = None
        while shard := pending_read.result():
            rows_done += len(shard.rows)
            # The reader's position is that of this shard only until the next read starts.
            share = reader.share_done(rows_done)
            pending_read = read_thread.submit(next, shards, None)
            records = None if shard.name in finished else job.records(shard)
            if pending_write is not None:
                summary.add(pending_write.result())
                pending_write = None
            if records is None:
                summary.add(job.checked_receipt(shard), is_resumed=True)
            else:
                pending_write = write_thread.submit(job.write, shard, records)
            progress(rows_done, share)
        if pending_write is not None:
            summary.add(pending_write.result())
