"""Fills a pool's store with many jobs in seconds, by copying the rows of some that it really took.

The copies differ from those jobs in their ids and their submissions' tokens, and have no log files. The
tables and their columns are read from the store itself.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
from pathlib import Path

from msgspec import msgpack

from hirsel.home.layout import Home


def copy_last_job(folder: Path, total: int) -> None:
    copy_jobs(folder, 1, total)


def copy_jobs(folder: Path, count: int, total: int) -> None:
    """Copy the last `count` jobs in turn, until the last id is `total`. The pool must be down."""
    with contextlib.closing(sqlite3.connect(Home(folder / "home").store)) as sql, sql:
        (last,) = sql.execute("SELECT max(id) FROM jobs").fetchone()
        for (table,) in sql.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            columns = [column[1] for column in sql.execute(f"PRAGMA table_info({table})")]
            key = "id" if table == "jobs" else "job"
            if key not in columns:
                continue
            for values in sql.execute(f"SELECT * FROM {table} WHERE {key} > ?", (last - count,)).fetchall():
                row = dict(zip(columns, values, strict=True))
                sql.executemany(
                    f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})",
                    (_copy(row, key, job) for job in range(row[key] + count, total + 1, count)),
                )
        sql.execute("UPDATE meta SET value = ? WHERE key = 'last_job'", (total,))
    os.sync()  # so that no measure waits for these writes


def _copy(row: dict[str, object], key: str, job: int) -> list[object]:
    changes: dict[str, object] = {key: job}
    if row.get("token"):
        changes["token"] = os.urandom(12).hex()
    if "record" in row and isinstance(record := msgpack.decode(row["record"]), dict) and key in record:
        changes["record"] = msgpack.encode(record | {key: job})
    return list((row | changes).values())
