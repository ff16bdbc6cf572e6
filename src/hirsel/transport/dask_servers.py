"""This module makes a Dask scheduler and worker that open no port, and cost next to nothing when idle.

It holds every use of a name that Dask does not document, so an upgrade of Dask is checked here alone.
`tests/daemon/test_dask_internals.py` fails when one of those names disappears.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import ssl
from collections.abc import Callable
from typing import Any

import dask
from distributed import Scheduler, SchedulerPlugin, Security, Worker, WorkerPlugin, rpc
from distributed.comm import Comm, connect
from distributed.comm.inproc import InProc, global_manager
from distributed.comm.tcp import MAX_BUFFER_SIZE, TLS
from distributed.node import ServerNode
from tornado.iostream import IOStream

HEARTBEAT = 10.0
LARGEST_BUFFER = int(MAX_BUFFER_SIZE)
"""A stream that is handed to Dask must be able to buffer this many bytes."""

# The pool runs no Dask tasks, so what serves them is off. Dask's time-to-live is off as well: it
# evicts healthy workers when the scheduler wakes from a pause, so the controller judges silence itself.
_CONFIG = {
    "distributed.admin.tick.interval": "5s",
    "distributed.admin.tick.cycle": "60s",
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.interval": "60s",
    "distributed.admin.system-monitor.log-length": 10,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.disk": False,
    "distributed.comm.compression": False,
    "distributed.comm.require-encryption": False,
    "distributed.comm.timeouts.connect": "5s",
    "distributed.diagnostics.nvml": False,
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.http.routes": [],
    "distributed.scheduler.idle-timeout": None,
    "distributed.scheduler.no-workers-timeout": None,
    "distributed.scheduler.preload": [],
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.worker-ttl": None,
    "distributed.worker.http.routes": [],
    "distributed.worker.lifetime.duration": None,
    "distributed.worker.preload": [],
    "distributed.worker.profile.enabled": False,
}
_UNUSED_CALLBACKS = ("idle-timeout", "no-workers-timeout", "find-missing", "shift_counters")


def configure(node_id: str, scratch: str) -> None:
    """Set Dask's config, overriding whatever the user's own says."""
    dask.config.set(_CONFIG | {"temporary-directory": scratch})
    # In-process addresses name the worker to the scheduler. Left alone, Dask builds them from the
    # route to a public address, which a closed network lacks and several nodes may share.
    global_manager._ip = node_id


class _Quiet(ServerNode):
    """A Dask server without its HTTP port, and without the periodic work that only Dask tasks need."""

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Start nothing, because Dask's HTTP port asks for no credentials, even under TLS."""

    def start_periodic_callbacks(self) -> None:
        for name in _UNUSED_CALLBACKS:
            self.periodic_callbacks.pop(name, None)
        super().start_periodic_callbacks()


class PoolScheduler(_Quiet, Scheduler):
    """The controller's Dask scheduler. It gives membership and transport, and runs no tasks."""

    def heartbeat_worker(self, **kwargs: Any) -> dict[str, Any]:
        return super().heartbeat_worker(**kwargs) | {"heartbeat-interval": HEARTBEAT}

    def coerce_address(self, addr: str | tuple[Any, ...], resolve: bool = True) -> str:
        """Never resolve an address, because a worker's is only a name."""
        return super().coerce_address(addr, resolve=False)

    async def serve_comm(self, comm: Comm) -> None:
        """Serve a connection that another listener has accepted, until it closes."""
        assert self.listener is not None
        await self.listener.on_connection(comm)
        await self.handle_comm(comm)


class PoolWorker(_Quiet, Worker):
    """An agent's Dask worker. It lasts as long as one link to the controller."""

    async def discard(self) -> None:
        """Close without notice, which a controller beyond a broken network would never acknowledge."""
        if self.batched_stream.comm is not None:
            self.batched_stream.abort()
        for comms in (*self.rpc.available.values(), *self.rpc.occupied.values()):
            for comm in list(comms):
                comm.abort()
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self.close(timeout=1, executor_wait=False), 3)


class MemberSecurity(Security):
    """Dask security that connects with the node's certificate. The worker listens only in its process."""

    def __init__(self, context: ssl.SSLContext) -> None:
        super().__init__(require_encryption=False)
        self._context = context

    def get_connection_args(self, role: str) -> dict[str, Any]:
        return {"ssl_context": self._context, "require_encryption": True}


def tls_comm(stream: IOStream, own_address: str, peer_address: str) -> Comm:
    return TLS(stream, f"tls://{own_address}", f"tls://{peer_address}")


def is_in_process(comm: Comm) -> bool:
    return isinstance(comm, InProc)


async def connect_to_scheduler(worker: Worker) -> Comm:
    """Open one more connection, with the worker's own credentials."""
    comm: Comm = await connect(worker.scheduler.address, **worker.connection_args)
    return comm


async def run_on_worker(
    scheduler: Scheduler, worker: str, failure: type[Exception], function: Callable[..., Any], *args: Any
) -> Any:
    """Call a function on a worker of any cluster, as `Client.run` does. If it raises, raise `failure`."""
    async with rpc(worker, connection_args=scheduler.connection_args) as remote:
        call = remote.run(function=pickle.dumps(function), args=pickle.dumps(args))
        answer = await asyncio.wait_for(call, 20)
    if answer["status"] != "OK":
        raise failure(answer["exception_text"])
    return answer["result"]


def make_scheduler(*plugins: SchedulerPlugin) -> PoolScheduler:
    security = Security(require_encryption=False)
    return PoolScheduler(protocol="inproc", dashboard=False, security=security, plugins=plugins)


def make_worker(scheduler: str, plugin: WorkerPlugin, security: Security | None = None) -> PoolWorker:
    """Make a worker that listens only within its process, so every connection of a node goes outwards."""
    return PoolWorker(
        scheduler,
        protocol="inproc",
        contact_address=f"tls://{os.urandom(8).hex()}.invalid:0" if security else None,
        nthreads=1,
        memory_limit=0,
        dashboard=False,
        plugins=(plugin,),
        security=security or Security(require_encryption=False),
        death_timeout=8,
        metrics={},
        startup_information={},
    )
