"""This module manages a site's DVMs. One is kept for new work, and any other drains."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Collection, Iterator
from typing import Any

from distributed import Scheduler, SchedulerPlugin

from hirsel.dvm.dvm import Dvm, Site
from hirsel.dvm.prrte import DvmError
from hirsel.home.background_tasks import BackgroundTasks

logger = logging.getLogger(__name__)

_CHECK_INTERVAL = 0.5
_MOST_LAUNCHES = 500
"""PRRTE and PMIx keep about 100 KiB for every job that they have run."""


class DvmManager(SchedulerPlugin):
    """The owner of a site's DVMs. A `DvmPlugin` has one, and a pool registers one with its own site."""

    name = "hirsel-dvm"

    def __init__(
        self,
        idle: float,
        timeout: float,
        give_up_after: float,
        site: Site,
        registered_as: SchedulerPlugin | None = None,
    ) -> None:
        self._idle, self._timeout, self._give_up_after = idle, timeout, give_up_after
        self.site, self._registered_as = site, registered_as or self
        self.current: Dvm | None = None
        self.running: dict[str, Dvm] = {}
        self._background = BackgroundTasks()
        self._booting, self._has_dvms = asyncio.Lock(), asyncio.Event()
        self._closed = False

    async def start(self, scheduler: Scheduler) -> None:
        self.begin(scheduler)

    def begin(self, scheduler: Scheduler) -> None:
        """Start watching the DVMs. Call it for a manager that Dask does not start."""
        self._scheduler = scheduler
        self._watcher = asyncio.create_task(self._watch())

    async def before_close(self, *_: Any, **__: Any) -> None:
        await self.close()

    async def close(self, spare: Collection[str] = ()) -> None:
        """End every DVM but those named."""
        self._closed = True
        self._watcher.cancel()
        for dvm in list(self.running.values()):
            if dvm.name in spare:
                del self.running[dvm.name]
                self._background.start(dvm.disconnect())
            else:
                self._end(dvm)
        await asyncio.gather(*self._background.unfinished, return_exceptions=True)

    @contextlib.asynccontextmanager
    async def shared(self, needed: Collection[str] = ()) -> AsyncIterator[Dvm]:
        """Yield the DVM that spans the present hosts. After a `DvmError` inside, it gets no more work."""
        async with self._booting:
            hosts, dvm = await self.site.hosts(), self.current
            if missing := set(needed) - hosts.keys():
                raise DvmError(f"{len(missing)} of its hosts have left")
            if (
                dvm is None
                or dvm.problem
                or dvm.hosts.keys() != hosts.keys()
                or dvm.launches >= _MOST_LAUNCHES
            ):
                self.current = None
                dvm = self.current = await self._boot(hosts)
        with self._holding(dvm):
            yield dvm

    @contextlib.asynccontextmanager
    async def private(self, hosts: dict[str, int]) -> AsyncIterator[Dvm]:
        """Yield a DVM for one job, which is stopped when that has ended."""
        with self._holding(dvm := await self._boot(hosts)):
            yield dvm

    async def adopt(self, name: str, hosts: dict[str, int], folder: str, shared: bool) -> None:
        """Take up a DVM that an earlier scheduler left running."""
        async with self._booting:
            dvm = self.running[name] = Dvm(name, self.site, hosts, folder, self._timeout)
            self._has_dvms.set()
            with contextlib.suppress(DvmError, OSError), self._holding(dvm):
                await dvm.connect()
                if shared:
                    self.current = dvm

    @contextlib.contextmanager
    def _holding(self, dvm: Dvm) -> Iterator[None]:
        dvm.holders += 1
        dvm.launches += 1
        try:
            yield
        except DvmError:
            self._retire(dvm)
            raise
        finally:
            dvm.holders -= 1
            dvm.used_at = time.monotonic()

    async def _boot(self, hosts: dict[str, int]) -> Dvm:
        if self._closed or not hosts:
            raise DvmError("the cluster is closing" if self._closed else "the cluster has no workers")
        name = os.urandom(6).hex()
        try:
            dvm = self.running[name] = Dvm(name, self.site, hosts, self.site.new_folder(name), self._timeout)
            self._has_dvms.set()
            with self._holding(dvm):
                await dvm.boot()
        except OSError as error:
            raise DvmError(f"the DVM did not start: {error}") from None
        logger.info("DVM %s is ready on %d hosts", name, len(hosts))
        return dvm

    def _retire(self, dvm: Dvm) -> None:
        if dvm is self.current:
            self.current = None

    def _end(self, dvm: Dvm) -> None:
        self._retire(dvm)
        if self.running.pop(dvm.name, None):
            self._background.start(dvm.stop())

    async def _watch(self) -> None:
        checks: dict[str, asyncio.Task[None]] = {}
        registered = False
        while True:
            if not self.running:
                self._has_dvms.clear()
                await self._has_dvms.wait()
            await asyncio.sleep(_CHECK_INTERVAL)
            registered, was = self._scheduler.plugins.get(self.name) is self._registered_as, registered
            if was and not registered:  # Dask does not tell a plugin that it has been removed
                self._closer = asyncio.create_task(self.close())
                return
            checks = {name: check for name, check in checks.items() if not check.done()}
            for dvm in list(self.running.values()):
                if problem := dvm.problem:
                    logger.warning("DVM %s is lost: %s", dvm.name, problem)
                    self._end(dvm)
                elif dvm.name not in checks and not dvm.holders:
                    checks[dvm.name] = asyncio.create_task(self._check(dvm))

    async def _check(self, dvm: Dvm) -> None:
        """Ping a busy DVM by starting a short job on it, and stop one that is idle or stays silent."""
        try:
            busy = await self.site.busy_hosts(dvm)
            if busy is not None:
                dvm.used_at = time.monotonic()
            if busy and time.monotonic() - dvm.answered_at > self._timeout:
                await dvm.spawn(["/bin/sh", "-c", "exec sleep 1"], [(host, 1) for host in busy])
        except DvmError as error:
            self._retire(dvm)
            dvm.silent_for += self._timeout
            if dvm.silent_for >= self._give_up_after:
                logger.warning("DVM %s is given up: %s", dvm.name, error)
                self._end(dvm)
            return
        dvm.silent_for = 0.0
        wanted = dvm is self.current and time.monotonic() - dvm.used_at < self._idle
        if busy is None and not dvm.holders and not wanted:
            logger.info("DVM %s is no longer needed", dvm.name)
            self._end(dvm)
