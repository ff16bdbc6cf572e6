"""This module reads a project's files, and sends the pool those chunks that it lacks."""

from __future__ import annotations

import contextlib
import marshal
import os
import stat
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from hirsel.client.snapshots import Call, Stamp, Taken, stamp_of
from hirsel.home.git_head import git_folder
from hirsel.model.errors import HirselError, StoreFailed, Unavailable
from hirsel.model.snapshots import Entry
from hirsel.snapshots.git_status import Index
from hirsel.snapshots.manifest import CHUNK_BYTES, digest, split_digests
from hirsel.snapshots.scan import Scan, unreadable

_BATCH_BYTES, _BATCH_CHUNKS, _BATCHES_UNDER_WAY = 8 * 2**20, 10_000, 2
_TRIES = 3
_NEVER: Stamp = (0, 0, -1, 0)


class _Sender:
    """The sender gathers chunks into batches, and sends some while the next is read."""

    def __init__(self, call: Call, threads: ThreadPoolExecutor) -> None:
        self._call, self._threads = call, threads
        self._batch: dict[bytes, bytes] = {}
        self._bytes = 0
        self._under_way: deque[Future[None]] = deque()

    def add(self, chunk: bytes) -> bytes:
        self._batch[name := digest(chunk)] = chunk
        self._bytes += len(chunk)
        if self._bytes >= _BATCH_BYTES or len(self._batch) >= _BATCH_CHUNKS:
            self.flush(_BATCHES_UNDER_WAY)
        return name

    def flush(self, left_under_way: int = 0) -> None:
        if self._batch:
            self._under_way.append(self._threads.submit(self._send, self._batch))
            self._batch, self._bytes = {}, 0
        while len(self._under_way) > left_under_way:
            self._under_way.popleft().result()

    def _send(self, batch: dict[bytes, bytes]) -> None:
        if missing := bytes(self._call("POST", "/v1/snapshots/missing", b"".join(batch))):
            chunks = [batch[name] for name in split_digests(missing)]
            self._call("POST", "/v1/snapshots/chunks", msgspec.msgpack.encode(chunks))


def upload(call: Call, top: bytes, commit: str | None, last: Taken | None, spared: list[bytes]) -> Taken:
    """Store a snapshot of the project at `top`. Files that are as they were in `last` are not read."""
    began_ns, index_path = time.time_ns(), git_folder(top) + b"/index"
    index_state = os.stat(index_path) if os.path.exists(index_path) else None
    index = Index(top, commit)
    scan = Scan(top, index.paths, spared)
    entries = _remembered(scan, last) if last else {}
    try:
        with ThreadPoolExecutor(_BATCHES_UNDER_WAY) as threads:
            id = _store(call, scan, entries, _Sender(call, threads))
    except StoreFailed:
        with contextlib.suppress(HirselError):
            call("POST", "/v1/snapshots/abandon", None)
        raise
    except Unavailable as error:
        raise Unavailable(
            f"the upload of the snapshot was interrupted, and no job was submitted: {error}; "
            "the next try sends only what is still missing"
        ) from None

    def settled(found: os.stat_result) -> Stamp:
        margin_ns = 20 * 10**6 if found.st_ctime_ns % 10**9 else 2 * 10**9  # some disks keep whole seconds
        return stamp_of(found) if found.st_ctime_ns < began_ns - margin_ns else _NEVER

    paths, settings = scan.folders | scan.files, scan.settings | {index_path: index_state}
    return Taken(
        id,
        commit,
        index.is_dirty(scan.files),
        list(paths),
        [settled(found) for found in paths.values()],
        {path: found and settled(found) for path, found in settings.items()},
        marshal.dumps({path: (e.kind, e.size, e.content) for path, e in entries.items()}),
    )


def _remembered(scan: Scan, last: Taken) -> dict[bytes, Entry]:
    stamps, known = dict(zip(last.paths, last.stamps, strict=True)), marshal.loads(last.digests)
    same = (path for path, found in scan.files.items() if stamps.get(path) == stamp_of(found))
    return {path: Entry(path, *known[path]) for path in same if path in known}


def _store(call: Call, scan: Scan, entries: dict[bytes, Entry], sender: _Sender) -> str:
    """Fill in `entries`, and send the manifest. A file whose chunks the pool turns out to lack is read."""
    names = [Entry(path, "folder") for path in scan.folders] + [Entry(x, "ignored") for x in scan.ignored]
    for _ in range(_TRIES):
        for path, found in scan.files.items():
            if path not in entries:
                with contextlib.suppress(FileNotFoundError):  # it was deleted a moment ago
                    entries[path] = _read(scan.top, path, found, sender)
        sender.flush()
        manifest = msgspec.msgpack.encode(names + [entries[path] for path in scan.files if path in entries])
        if not (missing := set(split_digests(bytes(call("POST", "/v1/snapshots", manifest))))):
            return digest(manifest).hex()
        for path in [
            x for x, entry in entries.items() if not missing.isdisjoint(split_digests(entry.content))
        ]:
            del entries[path]
    raise Unavailable("the pool pruned its files as they arrived")


def _read(top: bytes, path: bytes, found: os.stat_result, sender: _Sender) -> Entry:
    """Read a file, no further than it reached when it was listed, since it may be a log that still grows."""
    whole = top + b"/" + path
    try:
        if stat.S_ISLNK(found.st_mode):
            return Entry(path, "link", 0, os.readlink(whole))
        descriptor = os.open(whole, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            size, digests = 0, []
            while wanted := min(CHUNK_BYTES, found.st_size - size):
                chunk = os.read(descriptor, wanted)
                while 0 < len(chunk) < wanted and (more := os.read(descriptor, wanted - len(chunk))):
                    chunk += more
                size += len(chunk)
                digests += [sender.add(chunk)] if chunk else []
                if len(chunk) < wanted:
                    break
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise unreadable(whole, error) from None
    return Entry(path, "program" if found.st_mode & stat.S_IXUSR else "file", size, b"".join(digests))
