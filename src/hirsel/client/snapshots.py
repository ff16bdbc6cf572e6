"""This module gives a submission its snapshot.

A project is remembered with the state of each of its paths, so one that has not changed costs a `stat` for
each, and nothing is read, sent or even imported.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import time
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from hirsel.home.git_head import commit_of, work_tree
from hirsel.model.errors import BadRequest, NotFound

if TYPE_CHECKING:
    from hirsel.client.line import Line

Call = Callable[[str, str, Any], Any]
"""This makes a call to the pool, from a method, a path and a body."""
Stamp = tuple[int, int, int, int]
_CACHE_VERSION = 1
_CONTROLLER_TIMEOUT = 30.0


class Taken(NamedTuple):
    """This is a snapshot that was stored, with all that would show a change in the project since."""

    id: str
    commit: str | None
    dirty: bool | None
    paths: list[bytes]
    stamps: list[Stamp]
    """That of a path which had only just changed matches nothing, since its next change might not show."""
    settings: dict[bytes, Stamp | None]
    digests: bytes
    """This holds the digests of each file's chunks, marshalled apart as they are seldom needed."""


def stamp_of(found: os.stat_result) -> Stamp:
    return found.st_ctime_ns, found.st_mtime_ns, found.st_size, found.st_ino


def submit_with_snapshot(line: Line, body: dict[str, Any]) -> tuple[str, list[str]]:
    def call(method: str, path: str, content: Any) -> Any:
        return line.persist(method, path, content, time.monotonic() + _CONTROLLER_TIMEOUT)

    home = line.location.home.path if line.location.home else None
    with contextlib.suppress(NotFound):  # the last job that had the same snapshot may just have been pruned
        return line.submit(_with_snapshot(call, body, home))
    return line.submit(_with_snapshot(call, body, home))


def _with_snapshot(call: Call, body: dict[str, Any], home: str | None) -> dict[str, Any]:
    """Store the project around the submission's folder, and return the submission with its snapshot."""
    folder = os.path.realpath(body["cwd"].encode("utf-8", "surrogateescape"))
    if not os.path.isdir(folder):
        raise BadRequest(f"--snapshot copies a folder of this machine, and there is no {body['cwd']!r} here")
    top = work_tree(folder) or folder
    taken = _take(call, top, home)
    inner = os.path.relpath(folder, top)
    if inner != b"." and inner not in taken.paths:
        raise BadRequest(f"--snapshot would leave out the job's own folder, since {body['cwd']!r} is ignored")
    top_text, folder_text = (path.decode("utf-8", "surrogateescape") for path in (top, folder))
    snapshot = {"id": taken.id, "root": top_text, "dirty": taken.dirty}
    return body | {"snapshot": snapshot, "commit": taken.commit, "cwd": folder_text}


def _take(call: Call, top: bytes, home: str | None) -> Taken:
    caches = os.path.expanduser(os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hirsel"))
    cache = os.path.join(caches, "snapshots", f"{zlib.crc32(top):08x}")
    last, commit = _recall(cache, top), commit_of(top)
    try:
        stored = call("GET", "/v1/snapshots", {"id": last and last.id})["stored"]
    except NotFound:
        raise BadRequest("the pool's controller is of an earlier release, which has no --snapshot") from None
    if last and stored and last.commit == commit and _is_unchanged(top, last):
        return last
    from hirsel.client.upload import upload

    taken = upload(call, top, commit, last, [os.fsencode(path) for path in (caches, home) if path])
    with contextlib.suppress(OSError):  # without it, the next snapshot only takes longer
        _remember(cache, top, taken)
    return taken


def _is_unchanged(top: bytes, last: Taken) -> bool:
    for path, stamp in last.settings.items():
        if stamp != (stamp_of(os.stat(path)) if os.path.exists(path) else None):
            return False
    folder, lstat = os.open(top, os.O_PATH), os.lstat
    try:
        for path, stamp in zip(last.paths, last.stamps, strict=True):
            found = lstat(path, dir_fd=folder)
            if (found.st_ctime_ns, found.st_mtime_ns, found.st_size, found.st_ino) != stamp:
                return False
    except OSError:
        return False
    finally:
        os.close(folder)
    return True


def _recall(cache: str, top: bytes) -> Taken | None:
    with contextlib.suppress(OSError, EOFError, ValueError, TypeError), open(cache, "rb") as file:
        checksum, data = file.read(4), file.read()
        if zlib.crc32(data).to_bytes(4) == checksum:
            version, its_top, fields = marshal.loads(data)
            return Taken(*fields) if (version, its_top) == (_CACHE_VERSION, top) else None
    return None


def _remember(cache: str, top: bytes, taken: Taken) -> None:
    """Write the cache in place. Its checksum tells one that was cut short, or written by two at once."""
    os.makedirs(os.path.dirname(cache), 0o700, exist_ok=True)
    data = marshal.dumps((_CACHE_VERSION, top, tuple(taken)))
    with open(cache, "wb") as file:
        file.write(zlib.crc32(data).to_bytes(4) + data)
