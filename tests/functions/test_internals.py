"""An override that Dask no longer calls would do nothing, silently. The other tests use the rest."""

import asyncio
import inspect
import sys
from concurrent.futures import BrokenExecutor
from types import SimpleNamespace

import dask
import pytest
from distributed import Scheduler, Worker
from distributed.deploy import Cluster

from hirsel.dask import PoolCluster, calls, contact, executor, template, worker
from hirsel.dask.contact import hosts_to_listen_on, security_of
from hirsel.dask.credentials import new_credentials
from hirsel.dask.initializer import Initializer, anchor_for
from hirsel.dask.internals import ClusterScheduler
from hirsel.model.errors import HirselError


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (Scheduler, "start_http_server is_rootish _task_to_msg add_worker handle_worker remove_worker"),
        (Worker, "start_http_server"),
        (Cluster, "_start _close _wait_for_workers"),
    ],
)
def test_each_method_that_is_overridden_exists(kind, names):
    ours = {Scheduler: ClusterScheduler, Worker: worker.ClusterWorker, Cluster: PoolCluster}[kind]
    for name in names.split():
        assert getattr(ours, name) is not getattr(kind, name)
        assert inspect.iscoroutinefunction(getattr(ours, name)) == inspect.iscoroutinefunction(
            getattr(kind, name)
        )


def test_each_setting_is_one_that_dask_has():
    for key in (*worker._CONFIG, "distributed.admin.large-graph-warning-threshold"):
        dask.config.get(key, config=dask.config.merge(*dask.config.defaults))


def test_a_worker_says_which_side_cannot_connect(monkeypatch, tmp_path):
    monkeypatch.setattr("hirsel.dask.internals._CONNECT_TIMEOUT", 0.2)
    security = security_of(*new_credentials())

    async def check():
        async with ClusterScheduler(host="127.0.0.1", security=security) as gone:
            closed = gone.address
        with pytest.raises(HirselError, match="cannot connect to the caller's machine"):
            worker.find_scheduler([closed], security.get_connection_args("worker")["ssl_context"])
        async with ClusterScheduler(host="127.0.0.1", security=security) as scheduler:
            hidden = worker.ClusterWorker(
                scheduler.address, security=security, contact_address=closed, local_directory=tmp_path
            )
            with pytest.raises(RuntimeError) as caught:
                await hidden
            assert "is there a firewall" in str(caught.value.__cause__)

    asyncio.run(check())


@pytest.mark.parametrize("address", [None, "127.0.0.1:7711", "localhost:7711"])
def test_a_pool_that_takes_no_other_machine_is_served_on_loopback(address):
    assert hosts_to_listen_on({"controller": {"address": address}, "nodes": [{"address": None}]}) == [
        "127.0.0.1"
    ]


def test_an_initializer_that_fails_is_run_once_and_fails_every_call(monkeypatch, tmp_path):
    (once := tmp_path / "once").touch()

    def initializer():
        once.unlink()
        raise ValueError("no model")

    monkeypatch.setattr(calls.Setup, "initializer", Initializer(initializer, ()))
    anchor = anchor_for(initializer)
    for _ in range(2):
        with pytest.raises(BrokenExecutor, match=r"initializer raised ValueError.*no model") as caught:
            calls.unpack(calls.run(*calls.pack_function(int, anchor), calls.pack_arguments((), {}, anchor)))
        assert "in initializer" in str(caught.value.__cause__)


def test_a_worker_with_a_call_is_not_dismissed_though_fewer_could_hold_all_the_calls():
    workers = {name: SimpleNamespace(processing=set(keys)) for name, keys in enumerate(["a", "b", ""])}
    cluster = SimpleNamespace(scheduler=SimpleNamespace(workers=workers))

    assert asyncio.run(executor._OnePerCall(cluster, lambda: 1, interval=0).target()) == 2


def test_a_worker_refuses_a_caller_with_another_python(monkeypatch):
    text = contact.Contact([], "", "", [], 1, 0).as_text()
    monkeypatch.setattr(contact, "_VERSIONS", "Python 3.99")

    with pytest.raises(HirselError, match=rf"has Python 3.99.*Python 3.{sys.version_info.minor} and Hirsel"):
        contact.Contact.from_text(text)


def test_another_python_gets_the_callers_folders_and_none_of_its_packages(monkeypatch):
    own = ["/usr/src/app", "/data/code"]
    installed = ["/usr/lib/python3.12", "/usr/lib/python3/dist-packages", "/home/a/.local/lib/site-packages"]
    with monkeypatch.context() as patch:
        for name, value in {"path": own + installed, "base_prefix": "/usr", "platlibdir": "lib"}.items():
            patch.setattr(sys, name, value)
        path = template._import_path("/data", False, "python")

    assert path == own
