"""This module stores the steps of jobs. They are deleted with their job."""

from __future__ import annotations

import contextlib

from msgspec import msgpack

from hirsel.controller.store.damage import UNREADABLE
from hirsel.controller.store.database import Database
from hirsel.model.steps import Step


class StepStore:
    """This class saves steps, and finds those of an attempt."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def save(self, *steps: Step) -> None:
        rows = [(x.job, x.ticket, x.number, x.ended_at is None, msgpack.encode(x)) for x in steps]
        with self._database.transaction() as sql:
            sql.executemany("REPLACE INTO steps VALUES (?, ?, ?, ?, ?)", rows)

    def next_number(self, job: int, ticket: int) -> int:
        query = "SELECT max(number) + 1 FROM steps WHERE job = ? AND ticket = ?"
        return int(self._database.value(query, job, ticket) or 0)

    def of_attempt(self, job: int, ticket: int) -> list[Step]:
        return self._find("WHERE job = ? AND ticket = ?", job, ticket)

    def running(self, job: int, ticket: int) -> list[Step]:
        return self._find("INDEXED BY steps_running WHERE job = ? AND ticket = ? AND running", job, ticket)

    def all_running(self) -> list[Step]:
        return self._find("INDEXED BY steps_running WHERE running")

    def _find(self, condition: str, *values: int) -> list[Step]:
        steps = []
        for (record,) in self._database.sql.execute(
            f"SELECT CAST(record AS BLOB) FROM steps {condition}", values
        ):
            with contextlib.suppress(*UNREADABLE):
                steps.append(msgpack.decode(record, type=Step))
        return sorted(steps, key=lambda step: step.number)
