"""This module stores jobs, tasks, nodes and all else that the scheduler keeps. No id is ever reused."""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import logging
import secrets
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from hirsel.controller.store import damage, notifications, scattered_arrays
from hirsel.controller.store.clock import PoolClock
from hirsel.controller.store.database import Database
from hirsel.model.errors import StoreFailed
from hirsel.model.external_leases import ExternalLease
from hirsel.model.jobs.spec import Command
from hirsel.model.jobs.submission import Submission
from hirsel.model.offerings import Offering
from hirsel.model.programs import Program
from hirsel.model.quotas import Quota
from hirsel.model.records import Job, Node, State, Task, run_seconds
from hirsel.model.reservations import Reservation
from hirsel.model.users import UserRecord
from hirsel.scheduling.state.pool_state import Changes

logger = logging.getLogger(__name__)

_LINES_IN_A_ROW = 256
_encode = msgpack.Encoder().encode
_Record = TypeVar("_Record")
_NOT_SUCCEEDED = "tasks INDEXED BY tasks_not_succeeded WHERE state != 'succeeded'"


class Store:
    """The store commits the scheduler's changes, each batch in one transaction, and reads them back."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._sql = database.sql
        self._written: dict[int, bytes] = {}
        """By open job with a scattered array, what `scattered_arrays.summary` gave when it was stored."""
        self.damaged: set[int] = set()
        """The jobs with a record that could not be read."""
        self.unstartable: set[int] = set()
        """Those of them whose command, environment or lines are lost."""
        self.skipped: set[tuple[str, int | str]] = set()
        """The table and the id of each other record that could not be read."""
        database.before_close = self._write_progress
        self.command = lru_cache(maxsize=256)(self._command)
        self.environment = lru_cache(maxsize=32)(self._environment)
        self._lines = lru_cache(maxsize=32)(self._read_lines)
        if not (secret := self.number("secret")):
            with contextlib.suppress(StoreFailed):  # a pool must open on a full disk
                self.set_number("secret", secret := secrets.randbits(63))
        self.secret = b"%d" % secret
        """Each attempt's key is made from this."""

    def key_of(self, ticket: int) -> str:
        """Return the key with which an attempt asks for its checkpoints on other nodes."""
        return hmac.digest(self.secret, b"%d" % ticket, "sha256").hex()[:32]

    def number(self, key: str) -> float:
        return self.database.value("SELECT value FROM meta WHERE key = ?", key) or 0

    def set_number(self, key: str, value: float) -> None:
        self.database.write("REPLACE INTO meta VALUES (?, ?)", key, value)

    def save(
        self,
        changes: Changes,
        last_ticket: int,
        new: tuple[int, Submission] | None = None,
        outgoing: Sequence[notifications.Notification] = (),
    ) -> None:
        jobs = changes.jobs.values()
        summaries = {job.id: summary for job in jobs if (summary := scattered_arrays.summary(job))}
        # A commit that fails may have taken effect or not, so these are forgotten until it has succeeded.
        written = {id: self._written.pop(id) for id in self._written.keys() & changes.jobs}
        with self.database.transaction() as sql:
            if new:
                _add_command(sql, *new)
                if snapshot := new[1].command.snapshot:
                    row = new[0], changes.jobs[new[0]].user, snapshot.id
                    sql.execute("INSERT INTO job_snapshots VALUES (?, ?, ?)", row)
            sql.execute("REPLACE INTO meta VALUES ('last_ticket', ?)", (last_ticket,))
            changed = (j for j in jobs if j.id not in written or written[j.id] != summaries.get(j.id))
            _put_jobs(sql, changed, changes.tasks)
            sql.executemany(
                "REPLACE INTO tasks VALUES (?, ?, ?, ?)",
                [(task.job, task.index, task.state, _encode(task)) for task in changes.tasks.values()],
            )
            _put(sql, "nodes", changes.nodes)
            _put(sql, "loans", changes.loans)
            _put(sql, "offerings", changes.offerings)
            _put(sql, "quotas", changes.quotas)
            notifications.insert(sql, outgoing)
            _put(sql, "users", changes.users)
            _put(sql, "programs", changes.programs)
            for hour, user, tally in changes.usage:
                sql.execute(
                    "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (hour, user) DO UPDATE SET "
                    "leased = leased + ?3, idle = idle + ?4, outside = outside + ?5, weight = weight + ?6",
                    (hour, user, tally.leased, tally.idle, tally.outside, tally.weight),
                )
            if changes.reservations:
                _put(sql, "reservations", changes.reservations)
                last = max(*changes.reservations, self.number("last_reservation"))
                sql.execute("REPLACE INTO meta VALUES ('last_reservation', ?)", (last,))
            if changes.loans:
                last = max(*changes.loans, self.number("last_loan"))
                sql.execute("REPLACE INTO meta VALUES ('last_loan', ?)", (last,))
        self._written |= summaries

    def loans(self) -> list[ExternalLease]:
        return self._read(ExternalLease, "loans")

    def reservations(self) -> list[Reservation]:
        return self._read(Reservation, "reservations")

    def offerings(self) -> list[Offering]:
        return self._read(Offering, "offerings")

    def programs(self) -> list[Program]:
        return self._read(Program, "programs")

    def quotas(self) -> list[Quota]:
        return self._read(Quota, "quotas")

    def users(self) -> list[UserRecord]:
        return self._read(UserRecord, "users")

    def usage(self, first: int, end: int) -> dict[str, tuple[float, float, float]]:
        """Return each holder's card-seconds in these hours: leased, idle, and outside any lease."""
        sums = "sum(leased), sum(idle), sum(outside)"
        query = f"SELECT user, {sums} FROM usage WHERE hour >= ? AND hour < ? GROUP BY user"
        rows = self._sql.execute(query, (first, end))
        return {user: (leased, idle, outside) for user, leased, idle, outside in rows if leased or outside}

    def hours(self, since: float) -> list[tuple[int, str, float]]:
        """Return the weight that each user gained in each hour."""
        query = "SELECT hour, user, weight FROM usage WHERE hour >= ? AND weight"
        return self._sql.execute(query, (since // 3600,)).fetchall()

    def nodes(self) -> list[Node]:
        nodes = self._read(Node, "nodes")
        return nodes + [damage.node_in_place_of(str(id)) for table, id in self.skipped if table == "nodes"]

    def unfinished(self) -> tuple[list[Job], list[Task]]:
        """Return the unfinished jobs and their unfinished tasks. A job with a damaged record is held."""
        jobs = self.open_jobs()
        tasks = [task for job in jobs for task in self.open_tasks(job.id)]
        for job in jobs:  # nobody knows whether a task whose record is damaged has run
            job.restored |= job.id in self.damaged
        return jobs, tasks

    def open_jobs(self) -> list[Job]:
        """Return the unfinished jobs. One whose record is damaged cannot go on, so it ends as failed."""
        jobs = self._read_jobs("ended_at IS NULL ORDER BY id")
        for job in (job for job in jobs if job.ended_at is not None):
            with contextlib.suppress(StoreFailed):
                ending = "UPDATE jobs SET outcome = 'failed', failed = 1, ended_at = ? WHERE id = ?"
                self.database.write(ending, PoolClock(self.database).now(), job.id)
        return [job for job in jobs if job.ended_at is None]

    def open_tasks(self, job: int) -> list[Task]:
        return self._read_tasks(f"{_NOT_SUCCEEDED} AND job = ? AND state IN ('queued', 'running')", job)

    def job(self, job: int) -> Job | None:
        return next(iter(self._read_jobs("id = ?", job)), None)

    def jobs(
        self,
        after: int,
        limit: int,
        outcome: str | None = None,
        *,
        user: str | None = None,
        name: str | None = None,
        newest_first: bool = False,
    ) -> list[Job]:
        """Return a page of jobs. `name` is a GLOB pattern for the name in folded case."""
        way = "DESC" if newest_first else "ASC"
        condition = (
            "id > ?1 AND (?2 IS NULL OR outcome = ?2) AND (?4 IS NULL OR user = ?4) "
            f"AND (?5 IS NULL OR folded_name GLOB ?5) ORDER BY id {way} LIMIT ?3"
        )
        return self._read_jobs(condition, after, outcome, limit, user, name)

    def job_with_token(self, token: str) -> int | None:
        job: int | None = self.database.value("SELECT job FROM commands WHERE token = ?", token)
        return job

    def task(self, job: int, index: int) -> Task | None:
        return next(iter(self._read_tasks("tasks WHERE job = ? AND number = ?", job, index)), None)

    def lost_task(self, job: Job, index: int) -> Task | None:
        """Return a stand-in for the one task of a plain job that ended with a damaged record."""
        if job.id in self.damaged and job.outcome and job.spec.array is None:
            return Task(
                job=job.id, index=index, state=job.outcome, reason=damage.DAMAGED, ended_at=job.ended_at
            )
        return None

    def tasks(self, job: int, state: State | None = None, after: int = -1, limit: int = -1) -> list[Task]:
        return self._read_tasks(_tasks_in(state), job, after, state, limit)

    def task_indices(self, job: int, state: State | None, after: int, limit: int) -> list[int]:
        rows = self._rows("number", _tasks_in(state), (job, after, state, limit))
        return [index for (index,) in rows]

    def failed_indices(self, job: int, limit: int) -> list[int]:
        query = f"SELECT number FROM {_NOT_SUCCEEDED} AND job = ? AND state = ? ORDER BY number LIMIT ?"
        return [index for (index,) in self._sql.execute(query, (job, "failed", limit))]

    def ended_since(
        self, since: float, attached_since: float, user: str | None
    ) -> Iterator[tuple[int, int, int, int]]:
        """Yield each such job's id, and its succeeded, failed and cancelled tasks."""
        return self._sql.execute(
            "SELECT id, succeeded, failed, cancelled FROM jobs "
            "WHERE ended_at > ?1 AND (NOT attached OR ended_at > ?2) AND (?3 IS NULL OR user = ?3)",
            (since, attached_since, user),
        )

    def line(self, job: int, index: int) -> bytes:
        return self._lines(job, index - index % _LINES_IN_A_ROW)[index % _LINES_IN_A_ROW]

    def _read_lines(self, job: int, first: int) -> list[bytes]:
        source = "lines WHERE job = ? AND first = ?"
        return self._read_part(job, list[bytes], [b""] * _LINES_IN_A_ROW, source, first)

    def _command(self, job: int) -> Command:
        """Return a job's command, without its environment."""
        return self._read_part(job, Command, damage.DAMAGED_COMMAND, "commands WHERE job = ?")

    def _environment(self, job: int) -> dict[bytes, bytes]:
        source = "environments WHERE id = (SELECT environment FROM commands WHERE job = ?)"
        return self._read_part(job, dict[bytes, bytes], {}, source)

    def prunable(
        self, ended_before: float, keep: int, ended_by: float, limit: int, spared: Collection[int] = ()
    ) -> list[Job]:
        """Return jobs that ended too long ago or are not among the last `keep`, and ended by `ended_by`."""
        query = "SELECT ended_at FROM jobs WHERE ended_at IS NOT NULL ORDER BY ended_at DESC LIMIT 1 OFFSET ?"
        cut = min(max(ended_before, self.database.value(query, keep) or 0), ended_by)
        return self._read_jobs(
            f"ended_at <= ? AND id NOT IN ({','.join(map(str, spared))}) LIMIT ?", cut, limit
        )

    def delete(self, jobs: Sequence[Job]) -> None:
        """Delete finished jobs, and note whose logs each node has yet to delete."""
        with self.database.transaction() as sql:
            for job in jobs:
                environment = self.database.value("SELECT environment FROM commands WHERE job = ?", job.id)
                sql.execute("DELETE FROM jobs WHERE id = ?", (job.id,))
                for table in ("commands", "lines", "tasks", "steps", "job_snapshots"):
                    sql.execute(f"DELETE FROM {table} WHERE job = ?", (job.id,))
                sql.execute(
                    "DELETE FROM environments WHERE id = ?1 "
                    "AND NOT EXISTS (SELECT 1 FROM commands WHERE environment = ?1)",
                    (environment,),
                )
                for node in job.nodes:
                    sql.execute("REPLACE INTO forgotten VALUES (?, ?)", (node, job.id))

    def take_forgotten(self, node: str) -> list[int]:
        jobs = [job for (job,) in self._sql.execute("SELECT job FROM forgotten WHERE node = ?", (node,))]
        if jobs:
            self.database.write("DELETE FROM forgotten WHERE node = ?", node)
        return jobs

    def _read(self, kind: type[_Record], table: str) -> list[_Record]:
        """Read a whole table, less its damaged records, which are noted in `skipped`."""
        records, earlier = [], {each for each in self.skipped if each[0] == table}
        self.skipped -= earlier
        for id, record in self._rows("id, record", table, ()):
            try:
                records.append(msgpack.decode(record, type=kind))
            except damage.UNREADABLE:
                self.skipped.add((table, id))
                if (table, id) not in earlier:
                    logger.error("going on without %s %s, as %s", damage.SUBJECTS[table], id, damage.DAMAGED)
        return records

    def _rows(self, columns: str, source: str, parameters: Sequence[object]) -> list[Any]:
        columns = columns.replace("record", "CAST(record AS BLOB)")
        try:
            return self._sql.execute(f"SELECT {columns} FROM {source}", parameters).fetchall()
        except sqlite3.DatabaseError as error:
            raise self.database.unreadable(error) from None

    def _read_part(
        self, job: int, kind: type[_Record], stand_in: _Record, source: str, *more: object
    ) -> _Record:
        """Read one part of a job's submission. Without it, the job is still shown, and is never started."""
        rows = self._rows("record", source, (job, *more))
        with contextlib.suppress(IndexError, *damage.UNREADABLE):
            return msgpack.decode(rows[0][0], type=kind)
        self.damaged.add(job)
        self.unstartable.add(job)
        return stand_in

    def _read_tasks(self, source: str, *parameters: object) -> list[Task]:
        tasks = []
        for job, index, state, record in self._rows("job, number, state, record", source, parameters):
            try:
                tasks.append(msgpack.decode(record, type=Task))
            except damage.UNREADABLE:
                self.damaged.add(job)
                known: State = "queued" if state == "running" else state
                tasks.append(Task(job=job, index=index, state=known, reason=damage.DAMAGED))
        return tasks

    def _read_jobs(self, condition: str, *parameters: object) -> list[Job]:
        jobs = []
        for id, record in self._rows("id, record", f"jobs WHERE {condition}", parameters):
            try:
                jobs.append(msgpack.decode(record, type=Job))
            except damage.UNREADABLE:
                self.damaged.add(id)
                jobs.append(damage.job_in_place_of(self._sql, id))
        for job in filter(scattered_arrays.may_lag, jobs):
            query = "SELECT state, count(*) FROM tasks WHERE job = ? GROUP BY state"
            scattered_arrays.catch_up(job, dict(self._sql.execute(query, (job.id,))))
        return jobs

    def _write_progress(self) -> None:
        """Bring every record up to date, so that a closed store needs no catching up."""
        if self._written:
            with contextlib.suppress(StoreFailed), self.database.transaction() as sql:
                _put_jobs(sql, filter(None, map(self.job, self._written)), {})
            self._written.clear()


def _tasks_in(state: State | None) -> str:
    """Return the source of a query whose parameters are a job, an index to pass, the state and a limit."""
    source = "tasks WHERE 1" if state in (None, "succeeded") else _NOT_SUCCEEDED
    return f"{source} AND job = ?1 AND number > ?2 AND (?3 IS NULL OR state = ?3) ORDER BY number LIMIT ?4"


def _put_jobs(sql: sqlite3.Connection, jobs: Iterable[Job], tasks: Mapping[tuple[int, int], Task]) -> None:
    for job in jobs:
        task = tasks.get((job.id, 0)) if job.spec.array is None else None  # it is saved as the job ends
        ending = job.outcome, job.ended_at, job.spec.attached, job.succeeded, job.failed, job.cancelled
        seconds = run_seconds(job, task, job.ended_at) if job.ended_at else None
        searched = job.user, job.spec.name.casefold(), job.started_at, seconds
        row = job.id, *ending, _encode(job), *searched
        sql.execute("REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)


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
        record = _encode(lines[at : at + _LINES_IN_A_ROW])
        sql.execute("INSERT INTO lines VALUES (?, ?, ?)", (job, at, record))
    sql.execute("REPLACE INTO meta VALUES ('last_job', ?)", (job,))
