"""This module opens the store's SQLite file, and runs its transactions."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any

import hirsel
from hirsel.controller.store.backup_folder import BackupFolder
from hirsel.controller.store.migrations import VERSION, migrate
from hirsel.home.disks import disk_size, is_networked, shortage
from hirsel.home.layout import Home
from hirsel.model.errors import HirselError, StoreFailed
from hirsel.model.units import MIB

_PAGE_BYTES = 2048
"""A new store's pages are small, since a commit writes whole pages. An existing one keeps its size."""
_INCREMENTAL = 2
_SHRINK_PAGES = 500
_KEPT_FROM_MIGRATIONS = 3


class Database:
    """The database owns the SQLite connection, its transactions, and a reserve for a full disk."""

    def __init__(self, path: str, backs_up: bool = True) -> None:
        """Open the store. With `backs_up`, one of an earlier format is backed up before it is migrated."""
        self._path, self._folder = path, os.path.dirname(path)
        self._home, self._backs_up = Home(self._folder), backs_up
        self.before_close: Callable[[], None] = lambda: None
        self._reserve = min(4 * MIB, disk_size(self._folder) // 16)
        try:
            self.sql = sqlite3.connect(path, isolation_level=None, timeout=60 if is_networked(path) else 5)
            self._prepare()
        except sqlite3.Error as error:
            advice = shortage(self._folder) or "it was left as it is" + self._advice_on(error)
            raise HirselError(f"cannot open the pool's store {path}: {error}; {advice}") from None
        self._files = {each: os.stat(each) for each in (path, path + "-wal") if os.path.exists(each)}
        self._size = self._files[path].st_size

    def _advice_on(self, error: sqlite3.Error) -> str:
        damaged = getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
        return f"\nIt is damaged. {BackupFolder(self._home.backups).advice()}" if damaged else ""

    def unreadable(self, error: sqlite3.Error) -> HirselError:
        return HirselError(f"cannot read the pool's store {self._path}: {error}{self._advice_on(error)}")

    def _prepare(self) -> None:
        version = self.value("PRAGMA user_version")
        if version > VERSION:
            raise HirselError(
                f"the store {self._path} has format {version}, from a newer release; "
                f"Hirsel {hirsel.__version__} reads formats up to {VERSION}, so upgrade it"
            )
        if 0 < version < VERSION and self._backs_up:
            from hirsel.controller.store.archive import back_up

            back_up(self._home, "before-migration", _KEPT_FROM_MIGRATIONS)
        self.sql.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
        if not version:
            self.sql.execute(f"PRAGMA auto_vacuum = {_INCREMENTAL}")
        self._page = self.value("PRAGMA page_size")
        # WAL needs memory shared through the file, which network file systems do not give.
        self.sql.execute(f"PRAGMA journal_mode = {'PERSIST' if is_networked(self._folder) else 'WAL'}")
        self.sql.execute("PRAGMA synchronous = FULL")
        self.sql.execute(f"PRAGMA wal_autocheckpoint = {max(1, self._reserve // self._page // 2)}")
        self.sql.execute(f"PRAGMA journal_size_limit = {4 * self._reserve}")
        if version < VERSION:
            migrate(self.sql, version)
        if self.value("PRAGMA auto_vacuum") != _INCREMENTAL and not shortage(self._folder):
            with contextlib.suppress(sqlite3.OperationalError):  # it is tried again at the next start
                self.sql.executescript(f"PRAGMA auto_vacuum = {_INCREMENTAL}; VACUUM; PRAGMA wal_checkpoint")

    def displacement(self) -> str | None:
        """Say why what is committed now would be lost, if the files are no longer those that were opened."""
        for path, opened in self._files.items():
            try:
                found = os.stat(path)
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
                    return f"{path} was deleted"
                continue
            if not os.path.samestat(found, opened):
                return f"{path} was replaced"
            if path == self._path:
                if found.st_size < self._size and found.st_size < self._least_size():
                    return f"{path} was cut short"
                self._size = found.st_size
        return None

    def _least_size(self) -> float:
        """Return the least that the file can have shrunk to by itself."""
        with contextlib.suppress(sqlite3.Error):
            return max(1, int(self.value("PRAGMA page_count"))) * int(self._page)
        return math.inf

    def check_in_place(self) -> None:
        if problem := self.displacement():
            raise StoreFailed(f"the pool takes no more changes and is stopping, because {problem}")

    def owns(self, path: str) -> bool:
        """Say whether that is still one of the files that were opened."""
        with contextlib.suppress(OSError, KeyError):
            return os.path.samestat(os.stat(path), self._files[path])
        return False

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
        self.check_in_place()
        try:
            self.sql.execute("BEGIN IMMEDIATE")
            yield self.sql
            self.sql.execute("COMMIT")
        except sqlite3.Error as error:
            cause = shortage(self._folder) or f"{error}{self._advice_on(error)}"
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

    def shrink(self) -> Iterator[None]:
        """Give the free pages beyond the reserve back to the disk. It yields after each few."""
        if self.value("PRAGMA auto_vacuum") != _INCREMENTAL:
            return
        with contextlib.suppress(sqlite3.OperationalError):  # on a full disk they stay, and are used again
            while (spare := self.value("PRAGMA freelist_count") - self._reserve // self._page) > 0:
                self.check_in_place()
                self.sql.executescript(f"PRAGMA incremental_vacuum({min(spare, _SHRINK_PAGES)})")
                if spare <= _SHRINK_PAGES:
                    self.sql.executescript("PRAGMA wal_checkpoint")
                    self._size = 0
                yield

    def close(self) -> None:
        with contextlib.closing(self.sql):
            self.before_close()
