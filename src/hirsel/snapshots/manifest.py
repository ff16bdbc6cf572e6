"""A manifest lists a snapshot's entries, and its digest is the snapshot's id.

Digests are XXH3-128. They guard against accidents and not against forgery, so each user has a store apart.
"""

from __future__ import annotations

import msgspec
import xxhash

from hirsel.model import limits
from hirsel.model.errors import BadRequest
from hirsel.model.snapshots import Entry
from hirsel.model.text import quoted, readable

CHUNK_BYTES = 2**20
DIGEST_BYTES = 16
FILE_KINDS = ("file", "program")
_NOT_NAMES = frozenset((b"", b".", b".."))

digest = xxhash.xxh3_128_digest


def split_digests(digests: bytes) -> list[bytes]:
    if len(digests) == DIGEST_BYTES:
        return [digests]
    return [digests[at : at + DIGEST_BYTES] for at in range(0, len(digests), DIGEST_BYTES)]


def chunks_of(entries: list[Entry]) -> dict[bytes, int]:
    """Return the size of each chunk that the files consist of, by its digest."""
    return {
        chunk: min(CHUNK_BYTES, entry.size - at * CHUNK_BYTES)
        for entry in entries
        if entry.kind in FILE_KINDS
        for at, chunk in enumerate(split_digests(entry.content))
    }


def is_name(name: bytes) -> bool:
    return name not in _NOT_NAMES and b"\0" not in name


def parse(manifest: bytes) -> list[Entry]:
    """Return the entries, if each lies in a folder that comes before it and they are within the limits."""
    if len(manifest) > limits.MAX_MANIFEST_BYTES:
        raise BadRequest(f"a snapshot's list of paths may take {limits.MAX_MANIFEST_BYTES >> 20} MiB")
    try:
        entries = msgspec.msgpack.decode(manifest, type=list[Entry])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"that is not a snapshot's manifest: {error}") from None
    if len(entries) > limits.MAX_SNAPSHOT_PATHS or sum(e.size for e in entries) > limits.MAX_SNAPSHOT_BYTES:
        raise BadRequest(
            f"a snapshot may have {limits.MAX_SNAPSHOT_PATHS:,} paths "
            f"and {limits.MAX_SNAPSHOT_BYTES >> 30} GiB"
        )
    kinds: dict[bytes, str] = {}
    for entry in entries:
        parent, slash, name = entry.path.rpartition(b"/")
        placed = is_name(name) and entry.path not in kinds and (not slash or kinds.get(parent) == "folder")
        if not placed or not _is_whole(entry) or entry.path.count(b"/") >= limits.MAX_SNAPSHOT_DEPTH:
            raise BadRequest(f"a snapshot cannot hold its entry {quoted(readable(entry.path))}")
        kinds[entry.path] = entry.kind
    return entries


def _is_whole(entry: Entry) -> bool:
    if entry.kind in FILE_KINDS:
        return entry.size >= 0 and len(entry.content) == -(-entry.size // CHUNK_BYTES) * DIGEST_BYTES
    return entry.size == 0 and (entry.kind == "link") == bool(entry.content) and b"\0" not in entry.content
