"""This module keeps one user's snapshots in a database of their own, with each chunk once.

It is apart from the pool's store, so that no upload holds up a commit or makes a backup larger.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache

from hirsel.home.disks import free_bytes, log_margin
from hirsel.model.errors import BadRequest, HirselError, NotFound, StoreFailed
from hirsel.model.snapshots import Entry, FileRead, Part, Piece
from hirsel.model.units import format_size
from hirsel.snapshots import manifest
from hirsel.snapshots.manifest import CHUNK_BYTES, DIGEST_BYTES

VERSION = 1
UNUSED_FOR = 3600.0
"""What was uploaded and that no job came to use is deleted after this many seconds."""
_SCHEMA = f"""
PRAGMA page_size = 65536; PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE blobs (id INTEGER PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE chunks (
    digest BLOB PRIMARY KEY, blob INTEGER NOT NULL, size INTEGER NOT NULL,
    uses INTEGER NOT NULL, at REAL NOT NULL
) WITHOUT ROWID;
CREATE TABLE snapshots (id TEXT PRIMARY KEY, at REAL NOT NULL, manifest BLOB NOT NULL);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_PART_BYTES, _PART_PIECES, _IN_A_QUERY = 2 * 2**20, 2000, 500
_GONE = "its snapshot is not in the pool's home, as after a backup was restored elsewhere; submit it anew"


class SnapshotStore:
    """This is one user's store. Its methods block, each is one transaction, and only one runs at a time."""

    def __init__(self, path: str) -> None:
        self._path = path

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
            os.close(os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o600))
            with contextlib.closing(sqlite3.connect(self._path)) as sql, sql:
                if (version := sql.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                    raise HirselError(f"{self._path} was written by a newer release of Hirsel")
                if not version:
                    sql.executescript(_SCHEMA)
                sql.execute("PRAGMA secure_delete = FAST")
                yield sql
        except (OSError, sqlite3.Error) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise StoreFailed(f"the pool cannot use its store of snapshots, {self._path}: {cause}") from None

    def has(self, id: str) -> bool:
        with self._open() as sql:
            return _has(sql, id)

    def missing(self, digests: list[bytes]) -> list[bytes]:
        with self._open() as sql:
            sizes = _sizes(sql, digests)
        return [each for each in digests if each not in sizes]

    def add_chunks(self, chunks: Sequence[bytes | memoryview], now: float) -> None:
        named = {manifest.digest(chunk): chunk for chunk in chunks}
        with self._open() as sql:
            self._check_room(sum(map(len, chunks)))
            known, (last,) = _sizes(sql, list(named)), sql.execute("SELECT max(id) FROM blobs").fetchone()
            new = list(enumerate((name for name in named if name not in known), (last or 0) + 1))
            sql.executemany("INSERT INTO blobs VALUES (?, ?)", [(blob, named[name]) for blob, name in new])
            rows = [(name, blob, len(named[name]), now) for blob, name in new]
            sql.executemany("INSERT INTO chunks VALUES (?, ?, ?, 0, ?)", rows)

    def add_snapshot(self, listing: bytes, now: float) -> list[bytes]:
        """Store a manifest, or else return the chunks that it names and that are not here."""
        wanted, id = manifest.chunks_of(manifest.parse(listing)), manifest.digest(listing).hex()
        with self._open() as sql:
            if _has(sql, id):
                return []
            sizes = _sizes(sql, list(wanted))
            if missing := [name for name in wanted if name not in sizes]:
                return missing
            if sizes != wanted:
                raise BadRequest("the sizes in a snapshot's manifest are not those of its chunks")
            self._check_room(len(listing))
            sql.execute("INSERT INTO snapshots VALUES (?, ?, ?)", (id, now, listing))
            sql.executemany("UPDATE chunks SET uses = uses + 1 WHERE digest = ?", [(x,) for x in wanted])
        return []

    def _check_room(self, size: int) -> None:
        """Leave the disk the margin that logs leave it, so that no snapshot can stop the pool."""
        stats = os.statvfs(self._path)
        if free_bytes(stats) - size < log_margin(stats):
            raise StoreFailed(
                f"the controller's disk is too full for the snapshot, so no job was submitted: "
                f"{os.path.dirname(self._path)} has {format_size(free_bytes(stats))} free; "
                "`hirsel prune` makes room, and .hirselignore makes a snapshot smaller"
            )

    def part(self, id: str, start: tuple[int, int], base: str | None = None) -> Part:
        """Return the pieces from this entry and chunk on. Those that snapshot `base` has are only named."""
        pieces, size, (first, skipped) = list[Piece](), 0, start
        with self._open() as sql:
            if not _has(sql, id):
                raise NotFound(_GONE)
            entries, places = _entries(self, id), _places(self, base) if base and _has(sql, base) else {}
            for number in range(first, len(entries)):
                entry = entries[number]
                count = max(1, -(-entry.size // CHUNK_BYTES))
                for chunk in range(skipped if number == first else 0, count):
                    if size >= _PART_BYTES or len(pieces) >= _PART_PIECES:
                        return Part(pieces, (number, chunk))
                    data, held = entry.content, None
                    if entry.size:
                        name = entry.content[chunk * DIGEST_BYTES : (chunk + 1) * DIGEST_BYTES]
                        data = name if (held := places.get(name)) else self._chunk(sql, name)
                    pieces.append(Piece(entry.path, entry.kind, chunk * CHUNK_BYTES, data, held))
                    size += held.size if held else len(data)
        return Part(pieces)

    def _chunk(self, sql: sqlite3.Connection, name: bytes) -> bytes:
        query = "SELECT data FROM blobs WHERE id = (SELECT blob FROM chunks WHERE digest = ?)"
        if not (row := sql.execute(query, (name,)).fetchone()) or manifest.digest(row[0]) != name:
            raise self._damaged()
        return bytes(row[0])

    def _damaged(self) -> HirselError:
        return HirselError(f"its snapshot is damaged; delete {self._path}, and submit it anew")

    def read_entries(self, id: str) -> list[Entry]:
        with self._open() as sql:
            (listing,) = sql.execute("SELECT manifest FROM snapshots WHERE id = ?", (id,)).fetchone()
        if manifest.digest(listing).hex() != id:
            raise self._damaged()
        return manifest.parse(listing)

    def sweep(self, used: Collection[str], released: Collection[str], now: float) -> None:
        """Delete the snapshots that no job uses, if they are `released` or old, and the chunks of none."""
        with self._open() as sql:
            listed = sql.execute("SELECT id, at FROM snapshots").fetchall()
            unused = [x for x, at in listed if x not in used and (x in released or at < now - UNUSED_FOR)]
            for id in unused:
                (listing,) = sql.execute("SELECT manifest FROM snapshots WHERE id = ?", (id,)).fetchone()
                names = [(name,) for name in manifest.chunks_of(manifest.parse(listing))]
                sql.executemany("UPDATE chunks SET uses = uses - 1, at = 0 WHERE digest = ?", names)
                sql.execute("DELETE FROM snapshots WHERE id = ?", (id,))
            stale = "FROM chunks WHERE NOT uses AND at < ?"
            sql.execute(f"DELETE FROM blobs WHERE id IN (SELECT blob {stale})", (now - UNUSED_FOR,))
            sql.execute(f"DELETE {stale}", (now - UNUSED_FOR,))

    def drop_loose_chunks(self) -> None:
        """Delete what unfinished uploads have left."""
        with self._open() as sql:
            sql.execute("DELETE FROM blobs WHERE id IN (SELECT blob FROM chunks WHERE NOT uses)")
            sql.execute("DELETE FROM chunks WHERE NOT uses")


@lru_cache(maxsize=4)
def _entries(store: SnapshotStore, id: str) -> list[Entry]:
    return store.read_entries(id)


@lru_cache(maxsize=2)
def _places(store: SnapshotStore, id: str) -> dict[bytes, FileRead]:
    """Return where each chunk lies in a tree of this snapshot, by its digest."""
    return {
        chunk: FileRead(entry.path, at * CHUNK_BYTES, min(CHUNK_BYTES, entry.size - at * CHUNK_BYTES))
        for entry in _entries(store, id)
        if entry.size
        for at, chunk in enumerate(manifest.split_digests(entry.content))
    }


def _has(sql: sqlite3.Connection, id: str) -> bool:
    return sql.execute("SELECT 1 FROM snapshots WHERE id = ?", (id,)).fetchone() is not None


def _sizes(sql: sqlite3.Connection, digests: list[bytes]) -> dict[bytes, int]:
    def some(names: list[bytes]) -> Iterable[tuple[bytes, int]]:
        return sql.execute(
            f"SELECT digest, size FROM chunks WHERE digest IN ({'?,' * len(names)}NULL)", names
        )

    return dict(
        row for at in range(0, len(digests), _IN_A_QUERY) for row in some(digests[at : at + _IN_A_QUERY])
    )
