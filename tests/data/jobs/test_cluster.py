"""Beam's Dask runner, on two worker processes on loopback."""

import os
import signal
import subprocess

import numpy as np
import pytest
from distributed import Client, LocalCluster

from tests.support import commands, texts
from tests.support.jobs import invoke, records, run, write_rows

pytestmark = pytest.mark.slow


@pytest.mark.rotating(2)
def test_the_records_equal_the_local_runs_though_a_worker_is_killed(tiny_out, embedded, tmp_path):
    rows = [{"text": line} for line in texts.prose()[:30_000].splitlines() if line.strip()][:200]
    dataset = write_rows(tmp_path / "rows.jsonl", [*rows, "{"])
    flags = "--dataset", dataset, "--top-k", 2, "--shard-rows", 4
    local = run("distill", embedded.grpc, embedded.grpc, *flags, "--out", tmp_path / "local")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        beam = "--runner", "DaskRunner", "--dask_client_address", cluster.scheduler_address
        words = "distill", tiny_out, tiny_out, *flags, "--out", (out := tmp_path / "cluster"), *beam
        job = subprocess.Popen(
            [*commands.PROGRAM, *map(str, words)], stdout=subprocess.PIPE, text=True
        )

        def loads():
            from tfexport.data.jobs.job_model import _open_once

            return _open_once.cache_info().misses

        with commands.stopped_afterwards(job):
            commands.until(lambda: job.poll() is not None or len(list(out.glob("*.parquet"))) > 2)
            assert list(client.run(loads).values()) == [1, 1]
            os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
            assert len(list(out.glob("*.parquet"))) < local["shards"]
            assert "201 records in 51 shards" in job.communicate(timeout=300)[0]
        assert max(client.run(loads).values()) == 1
    for got, wanted in zip(records(out), records(tmp_path / "local"), strict=True):
        for name in "teacher_logprobs", "teacher_top_logprobs":
            assert np.allclose(got.pop(name), wanted.pop(name), atol=1e-4)
        assert got == wanted
    assert sorted(x.name for x in out.glob("_*")) == [
        "_job.json",
        "_receipts",
        "_vocabulary_map.json",
    ]

    result = invoke(
        "apply", tiny_out, "tokenize", *flags[:2], "--out", tmp_path / "x", *beam, "--kep=id"
    )
    assert result.exit_code == 2 and "has the option --kep" in result.output
