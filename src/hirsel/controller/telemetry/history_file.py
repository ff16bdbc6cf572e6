"""The cards' past readings are kept in an SQLite file of their own, which the pool can run without.

It has one row for each node and point, and holds nothing older than its span: about 45 KiB a card.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sqlite3
import struct
from collections.abc import Iterator, Mapping

from hirsel.controller.telemetry.history_points import SPANS, Point, decode, encode, merged
from hirsel.home.files import remove_file

logger = logging.getLogger(__name__)

_SETUP = """
PRAGMA locking_mode = EXCLUSIVE; -- with which a WAL needs no shared memory, and so works on NFS
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA wal_autocheckpoint = 250;
CREATE TABLE IF NOT EXISTS points (
    step INTEGER, slot INTEGER, node TEXT, cards BLOB NOT NULL, resumed INTEGER NOT NULL,
    PRIMARY KEY (step, slot, node)
) WITHOUT ROWID;
"""
_ADD = """
INSERT INTO points VALUES (?, ?, ?, ?, ?)
ON CONFLICT (step, slot, node) DO UPDATE SET cards = excluded.cards, resumed = resumed OR excluded.resumed
"""

Row = tuple[Point, bool]
"""A point, and whether its node's readings began again in it after an interruption."""


class HistoryFile:
    """The stored points. One thread at a time may use it, and a failure only sets `problem`."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._sql: sqlite3.Connection | None = None
        self.problem: str | None = None

    def add(self, at: float, rows: Mapping[str, Row]) -> None:
        """Merge each node's row into its point of each span, and delete the points that have run out."""
        with self._noting_failure(), self._open() as sql:
            for step, length in SPANS.values():
                slot = int(at // step)
                sql.execute("DELETE FROM points WHERE step = ? AND slot <= ?", (step, slot - length))
                sql.execute("DELETE FROM points WHERE step = ? AND slot > ?", (step, slot))
                query = "SELECT node, cards FROM points WHERE step = ? AND slot = ?"
                earlier = dict(sql.execute(query, (step, slot)))
                for node, (point, resumed) in rows.items():
                    cards = encode(merged(decode(earlier.get(node, b"")), point))
                    sql.execute(_ADD, (step, slot, node, cards, resumed))
            self.problem = None

    def read(self, node: str, step: int, slots: range) -> dict[int, Row]:
        with self._noting_failure():
            query = "SELECT slot, cards, resumed FROM points WHERE step = ? AND node = ? AND slot IN "
            rows = self._open().execute(f"{query} ({', '.join(map(str, slots))})", (step, node))
            return {slot: (decode(cards), bool(resumed)) for slot, cards, resumed in rows}
        return {}

    def close(self) -> None:
        if self._sql:
            self._sql.close()
        self._sql = None

    def _open(self) -> sqlite3.Connection:
        if self._sql is None:
            os.close(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600))
            self._sql = sqlite3.connect(self._path, timeout=0)
            self._sql.executescript(_SETUP)
        return self._sql

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            self._fail(
                f"readings cannot be stored: {error.strerror if isinstance(error, OSError) else error}"
            )
        except (sqlite3.DatabaseError, struct.error):
            self._fail("the stored readings were damaged, and begin again")
            with contextlib.suppress(OSError):
                remove_file(self._path)
                remove_file(f"{self._path}-wal")

    def _fail(self, problem: str) -> None:
        if problem != self.problem:
            logger.warning("%s (%s)", problem, self._path)
        self.problem = problem
        self.close()
