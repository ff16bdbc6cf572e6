"""This module turns a tar file into a snapshot's entries and chunks. It writes nothing to disk."""

from __future__ import annotations

import io
import tarfile

from msgspec.structs import replace

from hirsel.model import limits
from hirsel.model.errors import BadRequest
from hirsel.model.snapshots import Entry
from hirsel.model.text import quoted, readable
from hirsel.snapshots.manifest import CHUNK_BYTES, digest
from hirsel.snapshots.scan import NEVER_KEPT


def read_tar(archive: bytes | bytearray | memoryview) -> tuple[list[Entry], list[memoryview]]:
    """Return the entries, of which `manifest.parse` has yet to approve, and views of their chunks."""
    entries, chunks, view = dict[bytes, Entry](), list[memoryview](), memoryview(archive)
    for member in _members(view):
        names = _names(member.name)
        if not names or not NEVER_KEPT.isdisjoint(names) or member.isdev():
            continue
        path = b"/".join(names)
        if member.issparse() or len(names) > limits.MAX_SNAPSHOT_DEPTH:
            raise BadRequest(f"a snapshot cannot hold {quoted(readable(path))}, which is sparse or too deep")
        for depth in range(1, len(names)):
            entries.setdefault(folder := b"/".join(names[:depth]), Entry(folder, "folder"))
        if member.isdir():
            entries[path] = Entry(path, "folder")
        elif member.issym():
            entries[path] = Entry(path, "link", 0, member.linkname.encode("utf-8", "surrogateescape"))
        elif member.islnk():
            if (first := entries.get(b"/".join(_names(member.linkname)))) is None:
                raise BadRequest(f"the tar file lacks the file of the hard link {quoted(readable(path))}")
            entries[path] = replace(first, path=path)
        else:
            data = view[member.offset_data : member.offset_data + member.size]
            chunks += (own := [data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES)])
            digests = b"".join(map(digest, own))
            entries[path] = Entry(path, "program" if member.mode & 0o100 else "file", len(data), digests)
        if len(entries) > limits.MAX_SNAPSHOT_PATHS:
            raise BadRequest(f"a snapshot may have {limits.MAX_SNAPSHOT_PATHS:,} paths")
    return list(entries.values()), chunks


def _members(archive: memoryview) -> list[tarfile.TarInfo]:
    """List the members. `tarfile` stops quietly at a damaged header, so the archive's end is checked."""
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:", encoding="utf-8") as tar:
            members = tar.getmembers()
            if archive[tar.offset : tar.offset + tarfile.BLOCKSIZE] != bytes(tarfile.BLOCKSIZE):
                raise ValueError("it is cut short or damaged")
    except (tarfile.TarError, ValueError, OverflowError, LookupError, RecursionError) as error:
        raise BadRequest(f"the request must be a whole tar file that is not compressed: {error}") from None
    return members


def _names(path: str) -> list[bytes]:
    return [name for name in path.encode("utf-8", "surrogateescape").split(b"/") if name not in (b"", b".")]
