"""This module opens the store's SQLite file, and migrates its schema to the present version."""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import msgpack

import hirsel
from hirsel.home.disks import disk_size, is_networked, shortage
from hirsel.model.errors import HirselError, StoreFailed
from hirsel.model.units import MIB

_PAGE_BYTES = 2048
"""A new store's pages are small, since a commit writes whole pages. An existing one keeps its size."""
_FIRST = """
CREATE TABLE meta (key TEXT PRIMARY KEY, value) WITHOUT ROWID;
CREATE TABLE nodes (id TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY, outcome TEXT, ended_at REAL, attached INTEGER NOT NULL,
    succeeded INTEGER NOT NULL, failed INTEGER NOT NULL, cancelled INTEGER NOT NULL, record BLOB NOT NULL
);
CREATE INDEX jobs_by_end ON jobs (ended_at);
CREATE TABLE commands (
    job INTEGER PRIMARY KEY, token TEXT UNIQUE, environment INTEGER NOT NULL, record BLOB NOT NULL
);
CREATE INDEX commands_by_environment ON commands (environment);
CREATE TABLE environments (id INTEGER PRIMARY KEY, digest BLOB UNIQUE NOT NULL, record BLOB NOT NULL);
CREATE TABLE lines (job INTEGER, first INTEGER, record BLOB NOT NULL, PRIMARY KEY (job, first));
CREATE TABLE tasks (
    job INTEGER, number INTEGER, state TEXT NOT NULL, record BLOB NOT NULL, PRIMARY KEY (job, number)
) WITHOUT ROWID;
CREATE INDEX tasks_not_succeeded ON tasks (job, number, state) WHERE state != 'succeeded';
CREATE TABLE forgotten (node TEXT, job INTEGER, PRIMARY KEY (node, job)) WITHOUT ROWID;
CREATE TABLE members (node TEXT PRIMARY KEY, fingerprint TEXT UNIQUE NOT NULL, removed_at REAL);
CREATE TABLE invitations (digest BLOB PRIMARY KEY, made_at REAL NOT NULL, expires_at REAL NOT NULL);
CREATE TABLE ballast (filling BLOB);
"""
_LEASES = """
CREATE TABLE loans (id INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE offerings (id TEXT PRIMARY KEY, record BLOB NOT NULL);
"""
_ACCOUNTS = """
ALTER TABLE jobs ADD COLUMN user TEXT;
CREATE TABLE tokens (
    digest BLOB PRIMARY KEY, id TEXT NOT NULL, user TEXT NOT NULL, name TEXT,
    made_at REAL NOT NULL, expires_at REAL
);
CREATE TABLE quotas (id TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE usage (
    hour INTEGER, user TEXT, leased REAL NOT NULL, idle REAL NOT NULL, outside REAL NOT NULL,
    weight REAL NOT NULL, PRIMARY KEY (hour, user)
) WITHOUT ROWID;
"""
_SEARCH = """
ALTER TABLE tokens ADD COLUMN read_only INTEGER NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD COLUMN folded_name TEXT;
ALTER TABLE jobs ADD COLUMN started_at REAL;
UPDATE jobs SET user = field(record, 'user'), started_at = field(record, 'started_at'),
    folded_name = casefold(field(record, 'spec', 'name'));
"""
_MIGRATIONS = (_FIRST, _LEASES, _ACCOUNTS, _SEARCH)
"""Each takes a store from one version to the next."""
VERSION = len(_MIGRATIONS)


def _field(record: bytes, *path: str) -> Any:
    value = msgpack.decode(record)
    for name in path:
        value = value.get(name)
    return value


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
            self.sql.create_function("field", -1, _field)
            self.sql.create_function("casefold", 1, str.casefold)
            self.sql.executescript(
                f"BEGIN; {''.join(_MIGRATIONS[version:])} PRAGMA user_version = {VERSION}; COMMIT;"
            )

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
