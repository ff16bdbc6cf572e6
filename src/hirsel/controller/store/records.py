"""Jobs, tasks, nodes, loans and offerings on disk. No id is given out twice, even after pruning."""

from __future__ import annotations

import contextlib
import hashlib
import secrets
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace

from hirsel.controller.store.database import Database
from hirsel.model.errors import StoreFailed
from hirsel.model.external_leases import ExternalLease
from hirsel.model.jobs.spec import Command
from hirsel.model.jobs.submission import Submission
from hirsel.model.offerings import Offering
from hirsel.model.quotas import Quota
from hirsel.model.records import Job, Node, State, Task
from hirsel.scheduling.state.pool_state import Changes

_LINES_IN_A_ROW = 256
_encode = msgpack.Encoder().encode
_job, _task = msgpack.Decoder(Job).decode, msgpack.Decoder(Task).decode
_NOT_SUCCEEDED = "tasks INDEXED BY tasks_not_succeeded WHERE state != 'succeeded'"


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._sql = database.sql
        self.command = lru_cache(maxsize=256)(self._command)
        self.environment = lru_cache(maxsize=32)(self._environment)
        self._lines = lru_cache(maxsize=32)(self._read_lines)
        if not (secret := self.number("secret")):
            with contextlib.suppress(StoreFailed):  # a pool must open on a full disk
                self.set_number("secret", secret := secrets.randbits(63))
        self.secret = b"%d" % secret
        """From which each attempt's key is made."""

    def number(self, key: str) -> float:
        row = self._sql.execute("SELECT value FROM meta WHERE key = ?", (key,)).fetchone()
        return row[0] if row else 0

    def set_number(self, key: str, value: float) -> None:
        with self.database.transaction() as sql:
            sql.execute("REPLACE INTO meta VALUES (?, ?)", (key, value))

    def save(self, changes: Changes, last_ticket: int, new: tuple[int, Submission] | None = None) -> None:
        with self.database.transaction() as sql:
            if new:
                _add_command(sql, *new)
            sql.execute("REPLACE INTO meta VALUES ('last_ticket', ?)", (last_ticket,))
            sql.executemany(
                "REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                [
                    (
                        j.id,
                        j.outcome,
                        j.ended_at,
                        j.spec.attached,
                        j.succeeded,
                        j.failed,
                        j.cancelled,
                        _encode(j),
                        j.user,
                        j.spec.name.casefold(),
                        j.started_at,
                    )
                    for j in changes.jobs.values()
                ],
            )
            sql.executemany(
                "REPLACE INTO tasks VALUES (?, ?, ?, ?)",
                [(task.job, task.index, task.state, _encode(task)) for task in changes.tasks.values()],
            )
            _put(sql, "nodes", changes.nodes)
            _put(sql, "loans", changes.loans)
            _put(sql, "offerings", changes.offerings)
            _put(sql, "quotas", changes.quotas)
            for hour, user, tally in changes.usage:
                sql.execute(
                    "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (hour, user) DO UPDATE SET "
                    "leased = leased + ?3, idle = idle + ?4, outside = outside + ?5, weight = weight + ?6",
                    (hour, user, tally.leased, tally.idle, tally.outside, tally.weight),
                )
            if changes.loans:
                last = max(*changes.loans, self.number("last_loan"))
                sql.execute("REPLACE INTO meta VALUES ('last_loan', ?)", (last,))

    def loans(self) -> list[ExternalLease]:
        return [
            msgpack.decode(row[0], type=ExternalLease)
            for row in self._sql.execute("SELECT record FROM loans")
        ]

    def offerings(self) -> list[Offering]:
        rows = self._sql.execute("SELECT record FROM offerings")
        return [msgpack.decode(record, type=Offering) for (record,) in rows]

    def quotas(self) -> list[Quota]:
        return [msgpack.decode(row[0], type=Quota) for row in self._sql.execute("SELECT record FROM quotas")]

    def usage(self, since: float) -> dict[str, tuple[float, float, float]]:
        """Each user's card-seconds from the start of that hour: leased, idle, and outside any lease."""
        query = "SELECT user, sum(leased), sum(idle), sum(outside) FROM usage WHERE hour >= ? GROUP BY user"
        rows = self._sql.execute(query, (since // 3600,))
        return {user: (leased, idle, outside) for user, leased, idle, outside in rows if leased or outside}

    def hours(self, since: float) -> list[tuple[int, str, float]]:
        """The weight that each user gained in each hour."""
        return list(
            self._sql.execute("SELECT hour, user, weight FROM usage WHERE hour >= ?", (since // 3600,))
        )

    def nodes(self) -> list[Node]:
        rows = self._sql.execute("SELECT record FROM nodes")
        return [msgpack.decode(record, type=Node) for (record,) in rows]

    def open_jobs(self) -> list[Job]:
        rows = self._sql.execute("SELECT record FROM jobs WHERE ended_at IS NULL ORDER BY id")
        return [_job(record) for (record,) in rows]

    def open_tasks(self, job: int) -> list[Task]:
        query = f"SELECT record FROM {_NOT_SUCCEEDED} AND job = ? AND state IN ('queued', 'running')"
        return [_task(record) for (record,) in self._sql.execute(query, (job,))]

    def job(self, job: int) -> Job | None:
        row = self._sql.execute("SELECT record FROM jobs WHERE id = ?", (job,)).fetchone()
        return _job(row[0]) if row else None

    def jobs(self, after: int, limit: int, outcome: str | None = None) -> list[Job]:
        rows = self._sql.execute(
            "SELECT record FROM jobs WHERE id > ?1 AND (?2 IS NULL OR outcome = ?2) ORDER BY id LIMIT ?3",
            (after, outcome, limit),
        )
        return [_job(record) for (record,) in rows]

    def job_with_token(self, token: str) -> int | None:
        row = self._sql.execute("SELECT job FROM commands WHERE token = ?", (token,)).fetchone()
        return row[0] if row else None

    def task(self, job: int, index: int) -> Task | None:
        row = self._sql.execute(
            "SELECT record FROM tasks WHERE job = ? AND number = ?", (job, index)
        ).fetchone()
        return _task(row[0]) if row else None

    def tasks(self, job: int, state: State | None = None, after: int = -1, limit: int = -1) -> list[Task]:
        source = "tasks WHERE 1" if state in (None, "succeeded") else _NOT_SUCCEEDED
        rows = self._sql.execute(
            f"SELECT record FROM {source} AND job = ?1 AND number > ?2 AND (?3 IS NULL OR state = ?3) "
            "ORDER BY number LIMIT ?4",
            (job, after, state, limit),
        )
        return [_task(record) for (record,) in rows]

    def failed_indices(self, job: int, limit: int) -> list[int]:
        query = (
            f"SELECT number FROM {_NOT_SUCCEEDED} AND job = ? AND state = 'failed' ORDER BY number LIMIT ?"
        )
        return [index for (index,) in self._sql.execute(query, (job, limit))]

    def ended_since(
        self, since: float, attached_since: float, user: str | None
    ) -> Iterator[tuple[int, int, int, int]]:
        """Each such job's id, and its succeeded, failed and cancelled tasks."""
        return self._sql.execute(
            "SELECT id, succeeded, failed, cancelled FROM jobs "
            "WHERE ended_at > ?1 AND (NOT attached OR ended_at > ?2) AND (?3 IS NULL OR user = ?3)",
            (since, attached_since, user),
        )

    def line(self, job: int, index: int) -> bytes:
        return self._lines(job, index - index % _LINES_IN_A_ROW)[index % _LINES_IN_A_ROW]

    def _read_lines(self, job: int, first: int) -> list[bytes]:
        row = self._sql.execute(
            "SELECT record FROM lines WHERE job = ? AND first = ?", (job, first)
        ).fetchone()
        return msgpack.decode(row[0], type=list[bytes])

    def _command(self, job: int) -> Command:
        """Without its environment."""
        row = self._sql.execute("SELECT record FROM commands WHERE job = ?", (job,)).fetchone()
        return msgpack.decode(row[0], type=Command)

    def _environment(self, job: int) -> dict[bytes, bytes]:
        query = "SELECT e.record FROM commands JOIN environments e ON e.id = environment WHERE job = ?"
        return msgpack.decode(self._sql.execute(query, (job,)).fetchone()[0], type=dict[bytes, bytes])

    def prunable(self, ended_before: float, keep: int, ended_by: float, limit: int) -> list[Job]:
        """Jobs that ended too long ago or are not among the last `keep`, and ended by `ended_by`."""
        query = "SELECT ended_at FROM jobs WHERE ended_at IS NOT NULL ORDER BY ended_at DESC LIMIT 1 OFFSET ?"
        surplus = self._sql.execute(query, (keep,)).fetchone()
        cut = min(max(ended_before, surplus[0] if surplus else 0), ended_by)
        rows = self._sql.execute("SELECT record FROM jobs WHERE ended_at <= ? LIMIT ?", (cut, limit))
        return [_job(record) for (record,) in rows]

    def delete(self, jobs: Sequence[Job]) -> None:
        """Delete finished jobs, and note whose logs each node has yet to delete."""
        with self.database.transaction() as sql:
            for job in jobs:
                (environment,) = sql.execute(
                    "SELECT environment FROM commands WHERE job = ?", (job.id,)
                ).fetchone()
                sql.execute("DELETE FROM jobs WHERE id = ?", (job.id,))
                for table in ("commands", "lines", "tasks"):
                    sql.execute(f"DELETE FROM {table} WHERE job = ?", (job.id,))
                sql.execute(
                    "DELETE FROM environments WHERE id = ?1 "
                    "AND NOT EXISTS (SELECT 1 FROM commands WHERE environment = ?1)",
                    (environment,),
                )
                sql.executemany(
                    "REPLACE INTO forgotten VALUES (?, ?)", [(node, job.id) for node in job.nodes]
                )

    def take_forgotten(self, node: str) -> list[int]:
        jobs = [job for (job,) in self._sql.execute("SELECT job FROM forgotten WHERE node = ?", (node,))]
        if jobs:
            with self.database.transaction() as sql:
                sql.execute("DELETE FROM forgotten WHERE node = ?", (node,))
        return jobs


def _put(sql: sqlite3.Connection, table: str, records: Mapping[Any, object | None]) -> None:
    for key, record in records.items():
        if record is None:
            sql.execute(f"DELETE FROM {table} WHERE id = ?", (key,))
        else:
            sql.execute(f"REPLACE INTO {table} VALUES (?, ?)", (key, _encode(record)))


def _add_command(sql: sqlite3.Connection, job: int, submission: Submission) -> None:
    # A sweep submitted from one shell has one environment, which is most of each job's size.
    environment = _encode(submission.command.env)
    digest = hashlib.blake2b(environment, digest_size=20).digest()
    sql.execute("INSERT OR IGNORE INTO environments (digest, record) VALUES (?, ?)", (digest, environment))
    sql.execute(
        "INSERT INTO commands SELECT ?, ?, id, ? FROM environments WHERE digest = ?",
        (job, submission.token, _encode(replace(submission.command, env={})), digest),
    )
    lines = submission.lines or []
    for at in range(0, len(lines), _LINES_IN_A_ROW):
        sql.execute(
            "INSERT INTO lines VALUES (?, ?, ?)", (job, at, _encode(lines[at : at + _LINES_IN_A_ROW]))
        )
    sql.execute("REPLACE INTO meta VALUES ('last_job', ?)", (job,))
