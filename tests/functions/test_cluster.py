"""`PoolCluster` is used as any Dask cluster is."""

import asyncio
import re
from importlib.util import find_spec
from pathlib import Path

import dask
import psutil
import pytest
from distributed import Client, SchedulerPlugin, Security
from distributed.comm import connect

import hirsel
from hirsel.dask import PoolCluster, WorkerStartError
from rigs.needs import need
from rigs.pools import PATIENCE, PYTHON, eventually


def listening(pid):
    return [each.laddr.ip for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"]


def test_it_scales_and_adapts_and_opens_only_ports_that_need_its_key(pool, monkeypatch):
    for name in ("_TIME_TO_EXIT", "_CLOSE_TIMEOUT"):  # a slow machine's workers must not be cancelled
        monkeypatch.setattr(f"hirsel.dask.worker_jobs.{name}", PATIENCE)
    with PoolCluster(pool, gpu="4GB", cpus=2) as cluster, Client(cluster) as client:
        cluster.scale(2)
        client.wait_for_workers(2)
        held = client.scatter(list(range(10)))
        jobs = [pool.job(id).show() for id in cluster.workers.values()]

        assert [(job.request["cpus"], job.request["gpu_memory_bytes"]) for job in jobs] == [(2, 2**32)] * 2
        assert [listening(job.ranks[0]["pid"]) for job in jobs] == [["127.0.0.1"]] * 2
        assert not cluster.scheduler.services
        stranger = Security.temporary().get_connection_args("client")
        with pytest.raises(OSError, match="TLS certificate does not match"):
            asyncio.run(asyncio.wait_for(connect(cluster.scheduler_address, **stranger), 60))

        cluster.scale(1)
        eventually(lambda: len(pool.jobs()) == 1)
        assert client.submit(sum, held).result() == 45

        del held
        cluster.adapt(maximum=2, interval="50ms")
        eventually(lambda: not pool.jobs())
        assert dask.delayed(sum)([dask.delayed(abs)(-n) for n in range(4)]).compute() == 6
    assert not pool.jobs() and {pool.job(job.id).show().state for job in jobs} == {"succeeded"}


def test_workers_that_cannot_start_fail_tasks_and_waits(pool):
    with PoolCluster(pool, gpu=2) as cluster, pytest.raises(hirsel.BadRequest, match="2"):
        cluster.scale(1)
    with PoolCluster(pool, gpu=2) as cluster, Client(cluster) as client:
        cluster.adapt(interval="50ms")
        with pytest.raises(WorkerStartError):
            client.submit(str, client.submit(abs, 1)).result(60)
    with PoolCluster(pool, n_workers=1, python="/no/such/python") as cluster, Client(cluster) as client:
        with pytest.raises(WorkerStartError, match="/no/such/python"):
            client.wait_for_workers(1)
        assert isinstance(client.submit(abs, 1).exception(60), WorkerStartError)


def test_a_worker_that_has_yet_to_join_is_cancelled_before_the_scheduler_goes(pool):
    """Otherwise it could find no scheduler, and its job would fail."""
    states = []

    class Witness(SchedulerPlugin):
        async def before_close(self):
            states.append(job.show().state)

    with PoolCluster(pool, n_workers=1, begin="+1h") as cluster:
        (job,) = map(pool.job, cluster.workers.values())
        cluster.scheduler.add_plugin(Witness())
    assert states == ["cancelled"]


def test_the_optuna_example_finds_a_good_model(running_home):
    need(find_spec("optuna"), "needs optuna")
    script = Path(__file__).parents[2] / "examples/optuna/search.py"

    said = running_home.execute(PYTHON, script, "--trials", "16", "--workers", "1").stdout

    assert float(re.match(r"best of 16 trials: loss (\S+)", said)[1]) < 0.2  # guessing gives 0.25
