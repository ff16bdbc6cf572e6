"""This module finds damage in a store, and stands in for the records that cannot be read."""

from __future__ import annotations

import sqlite3
from typing import Any

import msgspec

from hirsel.controller.store.migrations import VERSION
from hirsel.model.jobs.spec import Command, JobSpec
from hirsel.model.records import Job, Node, Task
from hirsel.model.text import counted, first_of

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, TypeError, RecursionError)
DAMAGED = "its record in the store is damaged"
DAMAGED_COMMAND = Command(argv=(f"({DAMAGED})".encode(),), cwd=b"/")
"""No such program exists, so a job that is given this fails and says why."""
_CHECKED: tuple[tuple[str, str, Any], ...] = (
    ("job", "SELECT id, record FROM jobs", Job),
    ("job", "SELECT job, record FROM commands", Command),
    ("job", "SELECT job, record FROM tasks", Task),
    ("environment", "SELECT id, record FROM environments", dict[bytes, bytes]),
    ("node", "SELECT id, record FROM nodes", Node),
)


def job_in_place_of(sql: sqlite3.Connection, id: int) -> Job:
    """Make a finished job from the columns beside its record. Its logs may be on any node."""
    query = "SELECT user, folded_name, started_at, ended_at, outcome FROM jobs WHERE id = ?"
    user, name, started_at, ended_at, outcome = sql.execute(query, (id,)).fetchone()
    return Job(
        id=id,
        user=user or "",
        spec=JobSpec(name=name or ""),
        submitted_at=started_at or ended_at or 0.0,
        succeeded=int(outcome == "succeeded"),
        failed=int(outcome not in ("succeeded", "cancelled")),
        cancelled=int(outcome == "cancelled"),
        nodes={node for (node,) in sql.execute("SELECT id FROM nodes")},
        cancel_reason=DAMAGED,
        started_at=started_at,
        ended_at=ended_at or 0.0,
    )


def examine(path: str) -> tuple[str | None, str | None]:
    """Read the whole store. Return what is wrong with the file, and which of its records are unreadable."""
    from hirsel.controller.store.archive import read_only  # a controller's start need not wait for it

    found: dict[str, None] = {}
    try:
        with read_only(path) as sql:
            if (verdict := sql.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                return verdict.rpartition("***\n")[2], None
            if not (version := sql.execute("PRAGMA user_version").fetchone()[0]):
                return "it is empty", None
            for subject, query, kind in _CHECKED if version <= VERSION else ():
                decode = msgspec.msgpack.Decoder(kind).decode
                for id, record in sql.execute(query):
                    try:
                        decode(record)
                    except UNREADABLE:
                        found[f"{subject} {id}"] = None
    except sqlite3.Error as error:
        return str(error), None
    return None, f"{counted(len(found), 'record')}: {first_of(list(found))}" if found else None
