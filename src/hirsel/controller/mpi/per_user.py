"""A DVM runs as one user, so a shared pool has a site, with DVMs of its own, for each who runs MPI jobs."""

from __future__ import annotations

import asyncio
import contextlib
import os

from distributed import Scheduler

from hirsel.controller.controller import Controller
from hirsel.controller.mpi.dvm_site import PoolSite, may_be_in_use, user_sites
from hirsel.dvm.slots import Layout
from hirsel.model import messages as m
from hirsel.model.mpi import MPI_IS_OFF
from hirsel.model.steps import Step
from hirsel.scheduling.state import events


class Sites:
    """Keeps a `PoolSite` for each user, and hands each MPI attempt that is ready to the right one."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self.own = PoolSite(controller, None)
        self._sites: dict[str | None, PoolSite] = {None: self.own}
        self._scheduler: Scheduler | None = None
        self._unrecorded: set[tuple[str, str]] = set()
        """The node and the DVM of each daemon that no site has a record of, as after the home was lost."""
        controller.after_commit, controller.wire_step = self._after_commit, self._wire_step

    def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        with contextlib.suppress(OSError):
            for user in os.listdir(user_sites(self._controller)) if self._controller.shared else ():
                self._site_of(user)

    async def close(self) -> None:
        self._controller.after_commit = lambda: None
        await asyncio.gather(*(site.close() for site in self._sites.values()))

    def on_joined(self, node: str, daemons: list[str]) -> None:
        known = {name for site in self._sites.values() for name in site.on_joined(node, daemons)}
        self._unrecorded |= {(node, name) for name in daemons if name not in known}
        self._stop_unrecorded()

    def _stop_unrecorded(self) -> None:
        for node, name in sorted(self._unrecorded):
            if not may_be_in_use(self._controller, name):
                self._unrecorded.remove((node, name))
                self._controller.order(node, m.StopDaemon(name))

    def on_daemon_ended(self, node: str, news: m.DaemonEnded) -> None:
        for site in self._sites.values():
            site.on_daemon_ended(node, news)

    def _site_of(self, user: str | None) -> PoolSite:
        if user not in self._sites:
            assert self._scheduler is not None
            self._sites[user] = PoolSite(self._controller, user)
            self._sites[user].plugin.begin(self._scheduler)
        return self._sites[user]

    async def _wire_step(self, step: Step, layout: Layout) -> None:
        await self._site_of(self._controller.store.command(step.job).user).wire_step(step, layout)

    def _after_commit(self) -> None:
        self._stop_unrecorded()
        self._wire_what_is_ready()

    def _wire_what_is_ready(self) -> None:
        for ticket in self._controller.pool.take_unwired():
            if not self._controller.allows_mpi:  # it was queued before that changed
                self._controller.apply(events.Unwirable(ticket, MPI_IS_OFF))
            elif task := self._controller.view.tickets.get(ticket):
                self._site_of(self._controller.store.command(task.job).user).wire(ticket)
