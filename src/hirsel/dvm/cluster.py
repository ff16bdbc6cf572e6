"""This module runs a DVM's daemons on a plain Dask cluster."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from typing import Any

from distributed import Scheduler
from distributed.comm import get_address_host

from hirsel.dvm.dvm import Dvm
from hirsel.dvm.prrte import DvmError, require_prrte
from hirsel.slurm.allocation import Allocation
from hirsel.transport.dask_servers import run_on_worker

_REMOTE_TOOLS = ["--pmixmca", "ptl_base_remote_connections", "1"]
"""These arguments let `prun` connect from a task on another host."""
_wrappers: dict[str, subprocess.Popen[bytes]] = {}
"""These are the daemon wrappers that this process has started, by the DVM's name."""


class ClusterSite:
    """A plain Dask cluster as a `Site`. The scheduler and workers start the daemons, which die with them."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._allocation = Allocation.here()
        self.slurm = self._allocation is not None
        self.user: str | None = None
        self.own_host: str | None = socket.gethostname()
        self._host_of: dict[str, str] = {}
        self._starters: dict[str, list[str]] = {}
        self._slots: dict[str, int] = {}

    @property
    def address(self) -> str:
        """Return the address at which ranks reach this machine."""
        ip = get_address_host(self._scheduler.address)
        if self._allocation is not None and self._slots.keys() != {self.own_host}:
            return (
                socket.gethostname() if ip.startswith("127.") or "inproc" in self._scheduler.address else ip
            )
        return "127.0.0.1" if self._scheduler.address.startswith("inproc") else ip

    async def hosts(self) -> dict[str, int]:
        if self._allocation is not None:
            self._slots = self._slots or await asyncio.to_thread(self._allocation.slots)
            return self._slots
        workers = self._scheduler.workers
        found = await self._on_workers([w for w in workers if w not in self._host_of], _host_name)
        if found and not self._host_of and not any(isinstance(host, str) for host in found.values()):
            raise DvmError(f"no worker can run Hirsel's code; install it there ({found.popitem()[1]!r})")
        known = self._host_of | {worker: host for worker, host in found.items() if isinstance(host, str)}
        self._host_of = {worker: host for worker, host in known.items() if worker in workers}
        slots: Counter[str] = Counter()
        for worker, host in self._host_of.items():
            slots[host] += workers[worker].nthreads
        return dict(sorted(slots.items()))

    def new_folder(self, dvm: str) -> str:
        return tempfile.mkdtemp(prefix=f"hirsel-dvm-{dvm}-")

    async def start(self, dvm: Dvm, host: str | None, arguments: list[str]) -> None:
        if host is None:
            remote = dvm.hosts.keys() != {self.own_host}
            _start_wrapper(dvm.name, arguments + _REMOTE_TOOLS * remote, dvm.folder, self.slurm)
            return
        worker = next((worker for worker, its in self._host_of.items() if its == host), None)
        if worker is None:
            raise DvmError(f"the last worker on {host} has left")
        self._starters.setdefault(dvm.name, []).append(worker)
        outcome = (await self._on_workers([worker], _start_wrapper, dvm.name, arguments))[worker]
        if isinstance(outcome, Exception):
            raise DvmError(f"the worker on {host} cannot start the DVM's daemon: {outcome}")

    def problem(self, dvm: Dvm) -> str | None:
        if any(worker not in self._scheduler.workers for worker in self._starters.get(dvm.name, ())):
            return "a worker that held one of its daemons has left"
        if (wrapper := _wrappers.get(dvm.name)) is None or wrapper.poll() is None or wrapper.stdout is None:
            return None
        return f"prte exited. {wrapper.stdout.peek().decode(errors='replace')}".strip()  # type: ignore[attr-defined]

    async def busy_hosts(self, dvm: Dvm) -> list[str] | None:
        return [] if await dvm.jobs() else None

    async def stop(self, dvm: Dvm) -> None:
        await _stop_wrapper(dvm.name)
        workers = [w for w in self._starters.pop(dvm.name, ()) if w in self._scheduler.workers]
        await self._on_workers(workers, _stop_wrapper, dvm.name)

    async def _on_workers(
        self, workers: list[str], function: Callable[..., Any], *args: Any
    ) -> dict[str, Any]:
        """Call the function on each worker, and return each one's result or exception."""
        calls = (run_on_worker(self._scheduler, worker, DvmError, function, *args) for worker in workers)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        return dict(zip(workers, answers, strict=True))


def _host_name() -> str:
    return socket.gethostname()


def _start_wrapper(dvm: str, arguments: list[str], folder: str | None = None, slurm: bool = False) -> None:
    prrte = require_prrte()
    scratch = folder or tempfile.mkdtemp(prefix=f"hirsel-dvm-{dvm}-")
    env = prrte.environment(scratch, slurm)
    wrapper = [sys.executable, "-P", "-m", "hirsel.dvm.daemon_wrapper", scratch]
    _wrappers[dvm] = subprocess.Popen(
        wrapper + prrte.command(bool(folder), arguments),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=env,
        cwd="/",
        start_new_session=True,
    )


async def _stop_wrapper(dvm: str) -> None:
    if wrapper := _wrappers.pop(dvm, None):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            await asyncio.to_thread(wrapper.communicate, b".", 15)
