"""This module finds damage in a store, and stands in for the records that cannot be read."""

from __future__ import annotations

import sqlite3
from typing import Any

import msgspec

from hirsel.controller.store.migrations import VERSION
from hirsel.model.external_leases import ExternalLease
from hirsel.model.jobs.spec import Command, JobSpec
from hirsel.model.offerings import Offering
from hirsel.model.programs import Program
from hirsel.model.quotas import Quota
from hirsel.model.records import Job, Node, NodeInfo, Task
from hirsel.model.reservations import Reservation
from hirsel.model.text import counted, first_of
from hirsel.model.users import UserRecord

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, TypeError, RecursionError)
DAMAGED = "its record in the store is damaged"
DAMAGED_COMMAND = Command(argv=(f"({DAMAGED})".encode(),), cwd=b"/")
"""No such program exists, so a job that is given this fails and says why."""
_CHECKED: tuple[tuple[str, str, str, Any], ...] = (
    ("job", "jobs", "id", Job),
    ("job", "commands", "job", Command),
    ("job", "lines", "job", list[bytes]),
    ("job", "tasks", "job", Task),
    ("environment", "environments", "id", dict[bytes, bytes]),
    ("node", "nodes", "id", Node),
    ("lease", "loans", "id", ExternalLease),
    ("offering", "offerings", "id", Offering),
    ("quota", "quotas", "id", Quota),
    ("user", "users", "id", UserRecord),
    ("reservation", "reservations", "id", Reservation),
    ("program", "programs", "id", Program),
    ("audit entry", "audit", "id", dict[str, Any]),
)
"""Each is what a record describes, its table, the column that names it, and its type."""
SUBJECTS = {table: subject for subject, table, _, _ in _CHECKED}


def node_in_place_of(id: str) -> Node:
    """Make a node that offers nothing. Its own description replaces this one when it joins."""
    info = NodeInfo(id=id, name=f"damaged-{id[:8]}", millicpus=0, memory_bytes=0, controller_address="")
    return Node(info=info)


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
            tables = {name for (name,) in sql.execute("SELECT name FROM sqlite_master")}
            for subject, table, key, kind in _CHECKED if version <= VERSION else ():
                query = f"SELECT {key}, CAST(record AS BLOB) FROM {table}"
                decode = msgspec.msgpack.Decoder(kind).decode
                for id, record in sql.execute(query) if table in tables else ():
                    try:
                        decode(record)
                    except UNREADABLE:
                        found[f"{subject} {id}"] = None
    except sqlite3.Error as error:
        return str(error), None
    return None, f"{counted(len(found), 'record')}: {first_of(list(found))}" if found else None
