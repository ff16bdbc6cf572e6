"""This module keeps a store that went back in time from giving an id, or running a job, a second time.

Such a store begins a new *generation*: its unfinished jobs are held, and its ids skip past those that may
have been given meanwhile. The ranges that it skipped are its *gaps*. Tickets skip at every start, to the
time in microseconds, so that not even a copy that nobody has noticed repeats one.
"""

from __future__ import annotations

import contextlib
import logging
import sqlite3
import time
from typing import Literal

from hirsel.controller.store.backup_folder import BackupFolder
from hirsel.controller.store.clock import PoolClock
from hirsel.controller.store.records import Store
from hirsel.home.high_water import HighWaterFile
from hirsel.home.job_folders import job_folders
from hirsel.home.layout import Home
from hirsel.model.errors import StoreFailed
from hirsel.model.messages import HighWater
from hirsel.scheduling.state.pool_state import Changes

logger = logging.getLogger(__name__)

FAR_AHEAD = 1_000_000
"""Ids skip this far where nobody knows how many were given."""
_Counter = Literal["last_job", "last_ticket"]


class Continuity:
    """This class knows which ids the store gave, and notices when more were given than it knows of."""

    def __init__(self, home: Home, store: Store) -> None:
        self._home, self._store = home, store
        self.file = HighWaterFile(home.high_water)

    @property
    def generation(self) -> int:
        return int(self._store.number("generation"))

    @property
    def position(self) -> HighWater:
        number = self._store.number
        return HighWater(self.generation, int(number("last_job")), int(number("last_ticket")))

    def start(self, has_nodes: bool) -> None:
        """Check the store against the home, before a controller uses it."""
        home, stored, seen = self._home, self.position, self.file.mark
        given = seen.job
        if not stored.job:  # earlier releases kept no mark, but their jobs have left folders
            given = max(given, *job_folders(home.logs).values(), *job_folders(home.checkpoints).values(), 0)
        if given > stored.job or seen.ticket > stored.ticket or seen.generation > stored.generation:
            self.declare_loss(HighWater(seen.generation, given, seen.ticket))
        elif has_nodes:
            with contextlib.suppress(StoreFailed), self._store.database.transaction() as sql:  # a full disk
                self._skip(sql, "last_ticket", time.time_ns() // 1000)

    def gave(self, counter: _Counter, value: int) -> bool:
        """Say whether this store gave that job id or ticket, or may have."""
        query = "SELECT last >= ?2 FROM gaps WHERE counter = ?1 AND first <= ?2 ORDER BY first DESC LIMIT 1"
        return value <= self._store.number(counter) and not self._store.database.value(query, counter, value)

    def is_behind(self, seen: HighWater) -> bool:
        """Say whether a node has had orders that this store does not know it has missed."""
        if seen.generation != self.generation:
            return seen.generation > self.generation
        return bool(seen.ticket) and not self.gave("last_ticket", seen.ticket)

    def declare_loss(self, seen: HighWater) -> None:
        """Begin a generation because the store turned out to be older than `seen`."""
        held = self.begin_generation(seen)
        self._store.set_number("lost_at", PoolClock(self._store.database).now())
        BackupFolder(self._home.backups).pin_newest()
        logger.error(
            "the store %s is older than the pool, or new; ids go on after %d, and %d jobs are held",
            self._home.store,
            self.position.job,
            held,
        )

    def begin_generation(self, seen: HighWater) -> int:
        """Hold every unfinished job, skip past `seen`, and return how many jobs were held."""
        store, jobs = self._store, self._store.open_jobs()
        for job in jobs:
            job.restored = True
        store.save(Changes(jobs={job.id: job for job in jobs}), self.position.ticket)
        now = time.time_ns() // 1000
        # It is a time, so that of two restores of one backup the later wins.
        generation = max(self.generation + 1, seen.generation + 1, now)
        with store.database.transaction() as sql:
            self._skip(sql, "last_job", seen.job)
            self._skip(sql, "last_ticket", max(seen.ticket, now))
            for counter in ("last_loan", "last_reservation"):
                sql.execute("REPLACE INTO meta VALUES (?, ?)", (counter, store.number(counter) + FAR_AHEAD))
            sql.execute("REPLACE INTO meta VALUES ('generation', ?)", (generation,))
            sql.execute("DELETE FROM meta WHERE key = 'lost_at'")
        self.file.write(self.position)
        return len(jobs)

    def skip_jobs(self, last: int) -> None:
        with self._store.database.transaction() as sql:
            self._skip(sql, "last_job", last)

    def _skip(self, sql: sqlite3.Connection, counter: _Counter, last: int) -> None:
        if last > (given := self._store.number(counter)):
            extend = "UPDATE gaps SET last = ? WHERE counter = ? AND last = ?"
            if not sql.execute(extend, (last, counter, given)).rowcount:
                sql.execute("REPLACE INTO gaps VALUES (?, ?, ?)", (counter, given + 1, last))
            sql.execute("REPLACE INTO meta VALUES (?, ?)", (counter, last))
