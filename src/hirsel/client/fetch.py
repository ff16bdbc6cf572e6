"""This module brings back the files that a job wrote, and restores the code that it ran."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import xxhash

from hirsel.client.jobs import path_of
from hirsel.client.line import Line
from hirsel.model.errors import BadRequest, Conflict, HirselError
from hirsel.model.limits import MAX_SHARD_READ
from hirsel.model.snapshots import FileRead, Part, TreeAnswer, TreeRequest, Unreadable, WrittenFile
from hirsel.model.text import printable, readable
from hirsel.snapshots.confined import Confined

_READS_AT_ONCE = 1000


class _NodeFailed(Exception):
    """A node can give no more of its files."""


class _Holder:
    """This is one node that has a tree of the job."""

    def __init__(self, line: Line, job: str, id: str, name: str) -> None:
        self._line, self._path, self.name = line, f"{path_of(job)}/files?node={id}", name

    def ask(self, request: TreeRequest) -> TreeAnswer:
        raw = self._line.request("POST", self._path, msgspec.msgpack.encode(request))
        if (answer := msgspec.msgpack.decode(raw, type=TreeAnswer)).problem:
            raise _NodeFailed(answer.problem)
        return answer

    def contents(self, files: list[WrittenFile]) -> Iterator[bytes | Unreadable]:
        """Yield the pieces of all these files in order. Small files share a request."""
        batch, size = list[FileRead](), 0
        for read in (read for file in files for read in _reads(file)):
            if size + read.size > MAX_SHARD_READ or len(batch) == _READS_AT_ONCE:
                yield from self.ask(TreeRequest("read", batch)).data
                batch, size = [], 0
            batch.append(read)
            size += read.size
        yield from self.ask(TreeRequest("read", batch)).data


def _reads(file: WrittenFile) -> list[FileRead]:
    offsets = range(0, max(file.size, 1), MAX_SHARD_READ)
    return [FileRead(file.path, offset, min(MAX_SHARD_READ, file.size - offset)) for offset in offsets]


class _Fetch:
    """This is one fetch into one folder. Each file gets its name only once it is whole and on disk."""

    def __init__(self, folder: Confined, overwrite: bool, shared: set[bytes], has_repository: bool) -> None:
        self._folder, self._overwrite, self._shared = folder, overwrite, shared
        self._first: dict[bytes, tuple[bytes, bool]] = {}
        """For each path that several nodes have, the digest of the first copy and whether it is here now."""
        self._temporary = b".hirsel-fetch-%s" % os.urandom(6).hex().encode()
        self.fetched, self.unchanged, self.skipped, self.problems = (list[str]() for _ in range(4))
        self.size = 0
        self._has_repository = has_repository

    def take(self, holder: _Holder, files: list[WrittenFile]) -> None:
        done, wanted = list[WrittenFile](), list[WrittenFile]()
        for file in files:
            (done if self._is_here(file) else wanted).append(file)
        self.unchanged += [readable(file.path) for file in done]
        contents = holder.contents(wanted)
        for file in wanted:
            pieces = (next(contents) for _ in _reads(file))
            try:
                if self._receive(file, pieces, holder.name):
                    done.append(file)
            except OSError as error:
                shown = printable(readable(file.path))
                self.problems.append(f"{shown} was not fetched from {holder.name}: {error.strerror}")
                for _ in pieces:
                    pass
        if unnoted := [file for file in done if not file.fetched]:
            holder.ask(TreeRequest("note-fetched", files=unnoted))

    def _is_here(self, file: WrittenFile) -> bool:
        """Say whether an earlier fetch brought this very file, which then has its size and its time."""
        with contextlib.suppress(OSError):
            folder, name = self._folder.locate(file.path)
            found = os.lstat(name, dir_fd=folder)
            same = (found.st_size, found.st_mtime_ns) == (file.size, file.modified_ns)
            return same and file.fetched and file.path not in self._shared
        return False

    def _receive(self, file: WrittenFile, pieces: Iterator[bytes | Unreadable], node: str) -> bool:
        """Write one file, and say whether its content is now in the folder."""
        if self._has_repository and file.path.partition(b"/")[0] == b".git":
            raise OSError(0, "it would go into this folder's own repository; fetch into another folder")
        (folder, name), path = self._folder.locate(file.path, make=True), file.path
        try:
            digest = self._write(folder, file, pieces)
            if first := self._first.get(path):
                if first[0] == digest:
                    return first[1]
                suffix = b".from-" + node.replace("/", "_").encode()
                name, path = name + suffix, path + suffix
            present = _digest_of(folder, name)
            if present == digest:
                outcome = self.unchanged
            elif present is None or self._overwrite:
                os.rename(self._temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
                outcome, self.size = self.fetched, self.size + file.size
            else:
                outcome = self.skipped
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._temporary, dir_fd=folder)
        outcome.append(readable(path))
        if path in self._shared:
            self._first[path] = digest, outcome is not self.skipped
        return outcome is not self.skipped

    def _write(self, folder: int, file: WrittenFile, pieces: Iterator[bytes | Unreadable]) -> bytes:
        times = file.modified_ns, file.modified_ns
        if file.kind == "link":
            os.symlink(target := b"".join(map(_content, pieces)), self._temporary, dir_fd=folder)
            os.utime(self._temporary, ns=times, dir_fd=folder, follow_symlinks=False)
            return b"link " + target
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if file.kind == "program" else 0o666
        with open(os.open(self._temporary, flags, mode, dir_fd=folder), "wb") as copy:
            digest = xxhash.xxh3_128()
            for data in map(_content, pieces):
                digest.update(data)
                copy.write(data)
            if copy.tell() != file.size:
                raise OSError(0, "the job was changing it; fetch again")
            copy.flush()
            os.utime(copy.fileno(), ns=times)
            os.fsync(copy.fileno())  # the node's copy may be pruned as soon as this one is noted
        return digest.digest()


def _content(piece: bytes | Unreadable) -> bytes:
    if isinstance(piece, Unreadable):
        raise OSError(0, piece.cause)
    return piece


def _digest_of(folder: int, name: bytes) -> bytes | None:
    try:
        mode = os.lstat(name, dir_fd=folder).st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        return b"link " + os.readlink(name, dir_fd=folder) if stat.S_ISLNK(mode) else b""
    digest = xxhash.xxh3_128()
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder), "rb") as file:
        while data := file.read(2**20):
            digest.update(data)
    return digest.digest()


def fetch(line: Line, job: str, folder: str | None, overwrite: bool) -> dict[str, Any]:
    """Copy what the job wrote on every node. Of one path on several, the node with the latest comes first."""
    nodes = line.request("GET", path_of(job) + "/files")["nodes"]
    folder = os.path.abspath(os.path.expanduser(folder)) if folder else _default_folder(line, job)
    listed, problems = dict[_Holder, list[WrittenFile]](), list[str]()

    @contextlib.contextmanager
    def noting(holder: _Holder) -> Iterator[None]:
        try:
            yield
        except _NodeFailed as error:
            problems.append(f"the files on node {holder.name} were not all fetched: {error}")

    for holder in (_Holder(line, job, id, name) for id, name in nodes.items()):
        with noting(holder):
            listed[holder] = sorted(holder.ask(TreeRequest("list")).files, key=lambda file: file.path)
    copies = Counter(file.path for files in listed.values() for file in files)
    oldest_first = sorted((x for files in listed.values() for x in files), key=lambda file: file.modified_ns)
    latest = {file.path: file for file in oldest_first}
    with _opened(folder) as confined:
        shared = {path for path, count in copies.items() if count > 1}
        work = _Fetch(confined, overwrite, shared, os.path.lexists(os.path.join(folder, ".git")))
        for is_latest in (True, False):
            for holder, files in listed.items():
                with noting(holder):
                    work.take(holder, [file for file in files if (latest[file.path] is file) == is_latest])
    return {
        "folder": folder,
        "fetched": work.fetched,
        "bytes": work.size,
        "unchanged": work.unchanged,
        "skipped": work.skipped,
        "problems": list(dict.fromkeys(problems + work.problems)),
    }


def _default_folder(line: Line, job: str) -> str:
    """Return the project's top if this process is within the project, and else the current folder."""
    root, here = str(line.request("GET", path_of(job))["snapshot"]["root"]), os.getcwd()
    return root if (here + "/").startswith(root + "/") else here


def _opened(folder: str) -> Confined:
    try:
        os.makedirs(folder, exist_ok=True)
        return Confined(os.fsencode(folder))
    except OSError as error:
        raise BadRequest(f"cannot use the folder {printable(folder)}: {error.strerror}") from None


def restore_code(line: Line, job: str, folder: str) -> dict[str, Any]:
    """Write the job's snapshot into a new or empty folder, which is left as it was if that fails."""

    def part_at(start: tuple[int, int]) -> Part:
        raw = line.request("GET", path_of(job) + "/code", {"entry": start[0], "chunk": start[1]})
        return msgspec.msgpack.decode(raw, type=Part)

    part, folder, files = part_at((0, 0)), os.path.abspath(os.path.expanduser(folder)), 0
    if (existed := os.path.isdir(folder)) and os.listdir(folder):
        raise Conflict(f"{printable(folder)} is not empty; a job's code is restored into a new folder")
    with _opened(folder) as confined:
        try:
            while True:
                files += sum(confined.unpack(piece) is not None and not piece.offset for piece in part.pieces)
                if part.next is None:
                    return {"folder": folder, "files": files}
                part = part_at(part.next)
        except BaseException as error:
            for entry in list(os.scandir(folder)):
                (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
            if not existed:
                os.rmdir(folder)
            if isinstance(error, OSError):
                raise HirselError(
                    f"cannot restore the code in {printable(folder)}: {error.strerror}"
                ) from None
            raise
