"""This module runs the work on each user's store of snapshots in a thread, one piece at a time."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import TypeVar
from urllib.parse import quote, unquote

from hirsel.controller.store.database import Database
from hirsel.controller.store.snapshots import SnapshotStore
from hirsel.model.errors import HirselError

logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")


class SnapshotStores:
    """These are the stores of all users. Which job uses which snapshot is in the pool's own store."""

    def __init__(self, folder: str, database: Database) -> None:
        self._folder, self._database = folder, database
        self._stores: dict[str, SnapshotStore] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._wanted: defaultdict[str, list[str]] = defaultdict(list)
        self.kept: dict[int, tuple[float | None, str]] = {}
        """For each job that pruning has spared for the sake of its files, when it had ended and why."""
        self.swept_at = 0.0

    def users(self) -> list[str]:
        with contextlib.suppress(OSError):
            return [unquote(name[:-3]) for name in os.listdir(self._folder) if name.endswith(".db")]
        return []

    async def run(self, user: str, work: Callable[[SnapshotStore], _Result]) -> _Result:
        return await asyncio.shield(self._locked(user, lambda: work))

    async def _locked(self, user: str, plan: Callable[[], Callable[[SnapshotStore], _Result]]) -> _Result:
        """Do what `plan` returns once the store is free. Like its thread, it must not be cancelled."""
        if user not in self._stores:
            self._stores[user] = SnapshotStore(os.path.join(self._folder, quote(user, safe="") + ".db"))
        async with self._locks[user]:
            return await asyncio.to_thread(plan(), self._stores[user])

    async def has(self, user: str, id: str) -> bool:
        """Say whether a snapshot is stored. It stays so until the caller next waits for anything."""
        self._wanted[user].append(id)
        try:
            return await self.run(user, lambda store: store.has(id))
        finally:
            self._wanted[user].remove(id)

    async def sweep(self, user: str, released: Collection[str], now: float) -> None:
        """Delete the snapshots of pruned jobs that no other job uses, and what old uploads have left."""

        def plan() -> Callable[[SnapshotStore], None]:
            rows = self._database.sql.execute("SELECT snapshot FROM job_snapshots WHERE user = ?", (user,))
            used = {id for (id,) in rows} | set(self._wanted[user])
            return lambda store: store.sweep(used, released, now)

        try:
            await asyncio.shield(self._locked(user, plan))
        except HirselError as error:
            logger.warning("%s", error)
