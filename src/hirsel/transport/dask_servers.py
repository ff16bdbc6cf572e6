"""A Dask scheduler and worker that open no port of their own, and that cost next to nothing when idle."""

from __future__ import annotations

import asyncio
import contextlib
import os
import ssl
from typing import Any

import dask
from distributed import Scheduler, SchedulerPlugin, Security, Worker, WorkerPlugin
from distributed.comm.inproc import global_manager
from distributed.node import ServerNode

HEARTBEAT = 10.0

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
_NEEDLESS_CHORES = ("idle-timeout", "no-workers-timeout", "find-missing", "shift_counters")


def configure(node_id: str, scratch: str) -> None:
    """Outrank whatever the user's own Dask config says."""
    dask.config.set(_CONFIG | {"temporary-directory": scratch})
    # In-process addresses name the worker to the scheduler. Left alone, Dask builds them from the
    # route to a public address, which a closed network lacks and several nodes may share.
    global_manager._ip = node_id


class _Quiet(ServerNode):
    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Dask's HTTP port asks for no credentials, even under TLS."""

    def start_periodic_callbacks(self) -> None:
        for chore in _NEEDLESS_CHORES:
            self.periodic_callbacks.pop(chore, None)
        super().start_periodic_callbacks()


class PoolScheduler(_Quiet, Scheduler):
    def heartbeat_worker(self, **kwargs: Any) -> dict[str, Any]:
        return super().heartbeat_worker(**kwargs) | {"heartbeat-interval": HEARTBEAT}

    def coerce_address(self, addr: str | tuple[Any, ...], resolve: bool = True) -> str:
        """A worker's address is only a name, and must not be looked up."""
        return super().coerce_address(addr, resolve=False)


class PoolWorker(_Quiet, Worker):
    async def discard(self) -> None:
        """Close without a goodbye, which a controller beyond a broken network would never answer."""
        if self.batched_stream.comm is not None:
            self.batched_stream.abort()
        for comms in (*self.rpc.available.values(), *self.rpc.occupied.values()):
            for comm in list(comms):
                comm.abort()
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self.close(timeout=1, executor_wait=False), 3)


class MemberSecurity(Security):
    """Connects with the node's certificate. The worker's own listener is within its process."""

    def __init__(self, context: ssl.SSLContext) -> None:
        super().__init__(require_encryption=False)
        self._context = context

    def get_connection_args(self, role: str) -> dict[str, Any]:
        return {"ssl_context": self._context, "require_encryption": True}


def make_scheduler(*plugins: SchedulerPlugin) -> PoolScheduler:
    security = Security(require_encryption=False)
    return PoolScheduler(protocol="inproc", dashboard=False, security=security, plugins=plugins)


def make_worker(scheduler: str, plugin: WorkerPlugin, security: Security | None = None) -> PoolWorker:
    """The worker listens only within its process: every connection of a node goes outwards."""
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
