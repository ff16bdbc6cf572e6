"""This module stores the notifications that wait for delivery."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterable

from msgspec import DecodeError, Struct, msgpack

from hirsel.controller.store.database import Database
from hirsel.model.errors import StoreFailed


class Notification(Struct, frozen=True, omit_defaults=True):
    """One message for one URL."""

    id: int
    url: str
    title: str
    body: str
    level: str
    user: str | None = None
    """Whose rights open the URL, if not the pool's owner's."""
    job: int | None = None


def insert(sql: sqlite3.Connection, notifications: Iterable[Notification]) -> None:
    for each in notifications:
        sql.execute("REPLACE INTO notifications VALUES (?, ?)", (each.id, msgpack.encode(each)))


class NotificationStore:
    """The stored copy of the outbox. A write that fails is let pass, so a full disk can still be reported."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def waiting(self) -> list[Notification]:
        notifications = []
        for (record,) in self._database.sql.execute("SELECT record FROM notifications ORDER BY id"):
            with contextlib.suppress(DecodeError):  # a damaged one must not keep the pool down
                notifications.append(msgpack.decode(record, type=Notification))
        return notifications

    def delete(self, notifications: Iterable[Notification]) -> None:
        with contextlib.suppress(StoreFailed), self._database.transaction() as sql:
            sql.executemany("DELETE FROM notifications WHERE id = ?", [(x.id,) for x in notifications])

    def alerted(self) -> list[str]:
        """Return the keys of the problems that administrators have been told of."""
        return str(self._database.value("SELECT value FROM meta WHERE key = 'alerted'") or "").splitlines()

    def save_alerts(self, keys: Iterable[str], notifications: Iterable[Notification]) -> None:
        with contextlib.suppress(StoreFailed), self._database.transaction() as sql:
            sql.execute("REPLACE INTO meta VALUES ('alerted', ?)", ("\n".join(keys),))
            insert(sql, notifications)
