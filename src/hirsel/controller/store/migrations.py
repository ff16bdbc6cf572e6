"""This module holds the store's schema, as the steps from each version to the next."""

from __future__ import annotations

import contextlib
import sqlite3
from typing import Any

from msgspec import DecodeError, msgpack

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
_VERSION_5 = """
ALTER TABLE jobs ADD COLUMN run_seconds REAL;
UPDATE jobs SET run_seconds = last_run(
    CAST(record AS BLOB), (SELECT CAST(record AS BLOB) FROM tasks WHERE job = jobs.id), ended_at - started_at
) WHERE outcome IS NOT NULL;
CREATE TABLE gaps (counter TEXT, first INTEGER, last INTEGER NOT NULL, PRIMARY KEY (counter, first));
CREATE TABLE notifications (id INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE users (id TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE audit (
    id INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL, user TEXT NOT NULL, route TEXT NOT NULL,
    number INTEGER NOT NULL, target TEXT, record BLOB NOT NULL, UNIQUE (user, route, number)
);
CREATE TABLE programs (id TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE reservations (id INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE steps (
    job INTEGER, ticket INTEGER, number INTEGER, running INTEGER NOT NULL, record BLOB NOT NULL,
    PRIMARY KEY (job, ticket, number)
);
CREATE INDEX steps_running ON steps (job, ticket) WHERE running;
CREATE TABLE job_snapshots (job INTEGER PRIMARY KEY, user TEXT NOT NULL, snapshot TEXT NOT NULL);
"""
_MIGRATIONS = (_FIRST, _LEASES, _ACCOUNTS, _SEARCH, _VERSION_5)
"""Each takes a store from one version to the next."""
VERSION = len(_MIGRATIONS)


def _field(record: bytes, *path: str) -> Any:
    value = msgpack.decode(record)
    for name in path:
        value = value.get(name)
    return value


def _last_run(job: bytes, task: bytes, otherwise: float | None) -> Any:
    """Return how long the last attempt of a job that is no array ran. Its records may be damaged."""
    with contextlib.suppress(DecodeError, ValueError, TypeError, AttributeError, LookupError, RecursionError):
        if _field(job, "spec", "array") is None:
            last = _field(task, "attempts")[-1]
            return last["ended_at"] - last["started_at"] if last.get("started_at") else None
    return otherwise


def migrate(sql: sqlite3.Connection, version: int) -> None:
    """Take a store from `version` to the present one, in one transaction."""
    sql.create_function("field", -1, _field)
    sql.create_function("last_run", 3, _last_run)
    sql.create_function("casefold", 1, str.casefold)
    sql.executescript(f"BEGIN; {''.join(_MIGRATIONS[version:])} PRAGMA user_version = {VERSION}; COMMIT;")
