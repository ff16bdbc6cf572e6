"""This module answers the tasks and clients of a plain Dask cluster."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from distributed.comm import Comm

from hirsel.dvm.calls import RUN, URI
from hirsel.dvm.cluster import ClusterSite
from hirsel.dvm.launch import Launch
from hirsel.dvm.manager import DvmManager
from hirsel.dvm.prrte import DvmError
from hirsel.dvm.slots import Layout, Slots


class Service:
    """The scheduler's handlers that give the DVM's URI, and that run a program on it."""

    def __init__(self, manager: DvmManager, site: ClusterSite) -> None:
        self._manager, self._site = manager, site
        self._slots = Slots()
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    def handlers(self) -> dict[str, Any]:
        return {URI: self._uri, RUN: self._run}

    async def _uri(self) -> str:
        async with self._manager.shared() as dvm:
            await dvm.jobs()
            return dvm.uri

    async def _run(self, comm: Comm, **request: Any) -> dict[str, Any] | None:
        work = asyncio.create_task(self._launch(**request))
        try:
            while not work.done() and not comm.closed():  # a caller that has gone takes its ranks with it
                await asyncio.wait([work], timeout=0.5)
        finally:
            work.cancel()
            await asyncio.wait([work])
        return None if work.cancelled() else work.result()

    async def _launch(self, ranks: int, nodes: int | None, **command: Any) -> dict[str, Any]:
        layout = await self._take(ranks, nodes)
        try:
            launch = Launch(layout, self._site.address, **command)
            try:
                async with self._manager.shared(dict(layout)) as dvm:
                    return await launch.run(dvm)
            except DvmError:
                if launch.began:
                    raise
            async with self._manager.shared(dict(layout)) as dvm:
                return await launch.run(dvm)
        finally:
            self._slots.give_back(layout)
            self._freed.set()

    async def _take(self, ranks: int, nodes: int | None) -> Layout:
        async with self._turn:  # so that small launches cannot starve a large one
            while True:
                self._freed.clear()
                if layout := self._slots.take(await self._site.hosts(), ranks, nodes):
                    return layout
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._freed.wait(), 1)
