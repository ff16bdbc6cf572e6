"""This module opens the store's SQLite file, and runs its transactions."""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any

import hirsel
from hirsel.controller.store.migrations import VERSION, migrate
from hirsel.home.disks import disk_size, is_networked, shortage
from hirsel.model.errors import HirselError, StoreFailed
from hirsel.model.units import MIB

_PAGE_BYTES = 2048
"""A new store's pages are small, since a commit writes whole pages. An existing one keeps its size."""


class Database:
    """The database owns the SQLite connection, its transactions, and a reserve for a full disk."""

    def __init__(self, path: str) -> None:
        self._path, self._folder = path, os.path.dirname(path)
        self.before_close: Callable[[], None] = lambda: None
        self._reserve = min(4 * MIB, disk_size(self._folder) // 16)
        try:
            self.sql = sqlite3.connect(path, isolation_level=None)
            self._prepare()
        except sqlite3.Error as error:
            advice = shortage(self._folder) or "it was left as it is"
            raise HirselError(f"cannot open the pool's store {path}: {error}; {advice}") from None

    def _prepare(self) -> None:
        version = self.value("PRAGMA user_version")
        if version > VERSION:
            raise HirselError(
                f"the store {self._path} has format {version}, from a newer release; "
                f"Hirsel {hirsel.__version__} reads formats up to {VERSION}, so upgrade it"
            )
        self.sql.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
        self._page = self.value("PRAGMA page_size")
        # WAL needs memory shared through the file, which network file systems do not give.
        self.sql.execute(f"PRAGMA journal_mode = {'PERSIST' if is_networked(self._folder) else 'WAL'}")
        self.sql.execute("PRAGMA synchronous = FULL")
        self.sql.execute(f"PRAGMA wal_autocheckpoint = {max(1, self._reserve // self._page // 2)}")
        self.sql.execute(f"PRAGMA journal_size_limit = {4 * self._reserve}")
        if version < VERSION:
            migrate(self.sql, version)

    def value(self, query: str, *parameters: object) -> Any:
        """Return the first column of a query's first row, or `None` if it finds no row."""
        row = self.sql.execute(query, parameters).fetchone()
        return row[0] if row else None

    def write(self, statement: str, *parameters: object) -> int:
        """Commit one statement, and return how many rows it changed."""
        with self.transaction() as sql:
            return sql.execute(statement, parameters).rowcount

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self.sql.execute("BEGIN IMMEDIATE")
            yield self.sql
            self.sql.execute("COMMIT")
        except sqlite3.Error as error:
            cause = shortage(self._folder) or error
            raise StoreFailed(f"cannot write to the pool's store {self._path}: {cause}") from None
        finally:
            if self.sql.in_transaction:
                self.sql.execute("ROLLBACK")

    def keep_reserve(self) -> None:
        """Hold free pages inside the store's own files, so that jobs can still end once the disk is full."""
        free = self.value("PRAGMA freelist_count")
        journals = [self._path + suffix for suffix in ("-wal", "-journal")]
        journal = max((os.path.getsize(path) for path in journals if os.path.exists(path)), default=0)
        if min(free * self._page * 2, journal) >= self._reserve or shortage(self._folder):
            return
        with contextlib.suppress(StoreFailed):
            self.write("INSERT INTO ballast VALUES (zeroblob(?))", self._reserve)
            self.write("DELETE FROM ballast")

    def close(self) -> None:
        with contextlib.closing(self.sql):
            self.before_close()
