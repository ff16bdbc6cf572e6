"""The audit log stores who changed what."""

from __future__ import annotations

from typing import Any

from msgspec import Struct, msgpack

from hirsel.controller.store.damage import DAMAGED, UNREADABLE
from hirsel.controller.store.database import Database

KEPT_OF_A_KIND = 2_000
"""This many entries are kept for each user and route, so that no flood of calls pushes out any others."""


class AuditEntry(Struct, frozen=True, kw_only=True):
    """One call that changed the pool, or may have."""

    at: float
    user: str
    route: str
    action: str
    target: str | None = None
    owner: str | None = None
    """The user whose job the target is."""
    fields: dict[str, Any] = {}
    token: str | None = None
    """The id of the token that the caller showed."""
    finished: bool = True


class AuditLog:
    """This class adds entries to the store's audit log, and finds them."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, entry: AuditEntry) -> None:
        kind, of_kind = (entry.user, entry.route), "FROM audit WHERE user = ? AND route = ?"
        with self._database.transaction() as sql:
            number = (self._database.value(f"SELECT max(number) {of_kind}", *kind) or 0) + 1
            row = entry.at, *kind, number, entry.target, msgpack.encode(entry)
            sql.execute("INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)
            sql.execute(f"DELETE {of_kind} AND number <= ?", (*kind, number - KEPT_OF_A_KIND))

    def find(
        self, since: float, until: float, user: str | None, target: str | None, before: int, limit: int
    ) -> list[tuple[int, AuditEntry]]:
        """Return the newest matching entries with ids below `before`. A job as `target` covers its tasks."""
        rows = self._database.sql.execute(
            "SELECT id, at, user, route, target, CAST(record AS BLOB) FROM audit "
            "WHERE at >= ?1 AND at < ?2 AND (?3 IS NULL OR user = ?3) AND "
            "(?4 IS NULL OR target = ?4 OR (route LIKE '/v1/jobs/%' AND instr(target, ?4 || '.') = 1)) "
            "AND id < ?5 ORDER BY id DESC LIMIT ?6",
            (since, until, user, target, before, limit),
        )
        return [(id, _entry(*columns)) for id, *columns in rows]


def _entry(at: float, user: str, route: str, target: str | None, record: bytes) -> AuditEntry:
    try:
        return msgpack.decode(record, type=AuditEntry)
    except UNREADABLE:
        return AuditEntry(at=at, user=user, route=route, action=f"({DAMAGED})", target=target)
