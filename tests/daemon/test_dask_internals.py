"""Hirsel uses names that Dask does not document. These tests fail when a release of Dask drops one.

An override or a setting that Dask no longer knows would otherwise do nothing, silently.
"""

import ast
import asyncio
import inspect
from operator import attrgetter
from pathlib import Path

import dask
import pytest
from distributed import Scheduler, SchedulerPlugin, Security, Worker, WorkerPlugin
from distributed.comm.inproc import global_manager

import hirsel
from hirsel.transport import dask_servers

DOCUMENTED = {
    "distributed": {"Client", "Scheduler", "SchedulerPlugin", "Worker", "WorkerPlugin", "get_client"}
    | {"Adaptive", "KilledWorker", "Security"},
    "distributed.comm": {"Comm", "get_address_host"},
}


def test_no_other_module_imports_an_undocumented_name():
    for path in Path(hirsel.__file__).parent.rglob("*.py"):
        if path.match("dask/internals.py"):  # tests/functions checks its names
            continue
        if path == Path(dask_servers.__file__) or "distributed" not in (text := path.read_text()):
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in ("dask", "distributed"):
                assert {each.name for each in node.names} <= DOCUMENTED.get(node.module, set()), path


@pytest.mark.parametrize(
    ("kind", "method", "parameters"),
    [
        (Scheduler, "start_http_server", ()),
        (Scheduler, "start_periodic_callbacks", ()),
        (Scheduler, "heartbeat_worker", ()),
        (Scheduler, "coerce_address", ("addr", "resolve")),
        (Scheduler, "handle_comm", ("comm",)),
        (Scheduler, "remove_worker", ("stimulus_id", "expected", "close")),
        (Worker, "start_http_server", ()),
        (Worker, "start_periodic_callbacks", ()),
        (Worker, "close", ("timeout", "executor_wait")),
        (Security, "get_connection_args", ("role",)),
    ],
)
def test_each_method_that_is_overridden_or_called_exists(kind, method, parameters):
    assert set(parameters) <= inspect.signature(getattr(kind, method)).parameters.keys()


def test_each_setting_is_one_that_dask_has():
    for key in dask_servers._CONFIG:
        dask.config.get(key, config=dask.config.merge(*dask.config.defaults))


def test_a_running_scheduler_and_worker_have_each_name_that_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(global_manager, "_ip", None)  # which fails if there is no such attribute

    async def check():
        scheduler = dask_servers.make_scheduler(SchedulerPlugin())
        callbacks = set(scheduler.periodic_callbacks)
        async with scheduler:
            worker = dask_servers.make_worker(scheduler.address, WorkerPlugin())
            assert callbacks | worker.periodic_callbacks.keys() >= set(dask_servers._UNUSED_CALLBACKS)
            async with worker:
                assert scheduler.address.startswith("inproc://a-node/")
                attrgetter("listener.on_connection", "handlers", "connection_args")(scheduler)
                attrgetter("batched_stream.comm", "batched_stream.abort", "contact_address")(worker)
                attrgetter("available", "occupied")(worker.rpc)
                assert "run" in worker.handlers
                await worker.heartbeat()
                assert worker.periodic_callbacks["heartbeat"].callback_time == 1000 * dask_servers.HEARTBEAT
                comm = await dask_servers.connect_to_scheduler(worker)
                assert dask_servers.is_in_process(comm)
                await comm.close()

    with dask.config.set(dict.fromkeys([*dask_servers._CONFIG, "temporary-directory"])):  # it restores them
        dask_servers.configure("a-node", str(tmp_path))
        asyncio.run(check())
