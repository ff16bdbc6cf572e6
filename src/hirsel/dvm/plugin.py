"""This module holds the scheduler plugin for a plain Dask cluster."""

from __future__ import annotations

from typing import Any

from distributed import Scheduler, SchedulerPlugin

from hirsel.dvm.cluster import ClusterSite
from hirsel.dvm.manager import DvmManager
from hirsel.dvm.prrte import require_prrte
from hirsel.dvm.service import Service
from hirsel.model.units import parse_duration


class DvmPlugin(SchedulerPlugin):
    """Runs one DVM for the whole cluster.

    It is stopped after `idle` without a job, and started again on need. One that gives no answer for
    `patience` gets no more jobs, and one that gives none for `give_up_after` is ended with its jobs.
    """

    name = DvmManager.name
    idempotent = True

    def __init__(
        self, idle: str | float = "5m", patience: str | float = "20s", give_up_after: str | float = "5m"
    ) -> None:
        self._idle = parse_duration(idle, "idle")
        self._patience = parse_duration(patience, "patience")
        self._give_up_after = parse_duration(give_up_after, "give_up_after")
        self._manager: DvmManager | None = None

    async def start(self, scheduler: Scheduler) -> None:
        require_prrte()
        site = ClusterSite(scheduler)
        manager = self._manager = DvmManager(
            self._idle, self._patience, self._give_up_after, site, registered_as=self
        )
        scheduler.handlers.update(Service(manager, site).handlers())
        manager.begin(scheduler)
        if await site.hosts():
            try:
                async with manager.shared():
                    pass
            except BaseException:
                await manager.close()
                raise

    async def before_close(self, *_: Any, **__: Any) -> None:
        await self.close()

    async def close(self) -> None:
        if self._manager:
            await self._manager.close()
