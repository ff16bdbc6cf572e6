"""This module reads git's index, and tells whether a work tree differs from its commit.

It runs no git, and so none of the programs that a repository's config may name.
"""

from __future__ import annotations

import hashlib
import os
import stat
import struct
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from hirsel.home.git_head import commit_of, common_folder, git_folder
from hirsel.snapshots.git_objects import offset_number, read_object

_SUBMODULE, _EXTENDED, _NOT_CHECKED_OUT, _ASSUMED_UNCHANGED = 0o160000, 0x4000, 0x4000, 0x8000
_UNREADABLE = (OSError, ValueError, LookupError, RecursionError, struct.error, zlib.error)


class Tracked(NamedTuple):
    """This is what the index says of one path."""

    mode: int
    blob: bytes
    stamp: tuple[int, int, int] | None
    """Its time of change, time of modification and size, or `None` if git does not look at the file."""


class Index:
    """This is the index of one work tree. `paths` is empty if there is none, or it cannot be read."""

    def __init__(self, top: bytes, commit: str | None) -> None:
        self._top, self._commit, self._git = top, commit, git_folder(top)
        self._hash = hashlib.sha256 if commit and len(commit) == 64 else hashlib.sha1
        self.paths: dict[bytes, Tracked] = {}
        self._readable, self._written_ns = True, 0
        try:
            with open(self._git + b"/index", "rb") as file:
                self._written_ns = os.fstat(file.fileno()).st_mtime_ns
                self.paths, shared = _parse(file.read(), width := self._hash().digest_size)
            if shared:  # Its paths, with those deleted since, tell what is tracked but not what has changed.
                self._readable = False
                with open(self._git + b"/sharedindex." + shared.hex().encode(), "rb") as file:
                    self.paths |= _parse(file.read(), width)[0]
        except FileNotFoundError:
            pass
        except _UNREADABLE:
            self._readable = False

    def is_dirty(self, files: Mapping[bytes, os.stat_result]) -> bool | None:
        """Say whether anything is changed, staged or untracked. `files` are those that are not ignored."""
        if self._commit is None or not self._readable:
            return None
        try:
            commit = read_object(common_folder(self._git) + b"/objects", bytes.fromhex(self._commit))
            return commit[5:].partition(b"\n")[0] != self._tree().hex().encode() or self._differs(files)
        except _UNREADABLE:
            return None

    def _differs(self, files: Mapping[bytes, os.stat_result]) -> bool:
        modules = tuple(path + b"/" for path, tracked in self.paths.items() if tracked.mode == _SUBMODULE)
        if any(not path.startswith(modules) for path in files.keys() - self.paths.keys()):
            return True
        for path, tracked in self.paths.items():
            if tracked.mode != _SUBMODULE:
                if tracked.stamp and self._is_changed(path, tracked, files.get(path)):
                    return True
            elif os.path.exists((top := os.path.join(self._top, path)) + b"/.git"):
                own = {x[len(path) + 1 :]: found for x, found in files.items() if x.startswith(path + b"/")}
                if commit_of(top) != tracked.blob.hex() or Index(top, tracked.blob.hex()).is_dirty(own):
                    return True
        return False

    def _is_changed(self, path: bytes, tracked: Tracked, found: os.stat_result | None) -> bool:
        try:
            found = found or os.lstat(os.path.join(self._top, path))
        except OSError:
            return True
        is_link = stat.S_ISLNK(found.st_mode)
        if stat.S_IFMT(found.st_mode) != stat.S_IFMT(tracked.mode):
            return True
        stamp = found.st_ctime_ns, found.st_mtime_ns, found.st_size
        if stamp == tracked.stamp and found.st_mtime_ns < self._written_ns:
            return False
        blob, path = self._hash(b"blob %d\0" % found.st_size), os.path.join(self._top, path)
        if is_link:
            blob.update(os.readlink(path))
            return blob.digest() != tracked.blob
        with open(path, "rb") as file:
            same = hashlib.file_digest(file, lambda: blob).digest() == tracked.blob
        return not same or bool((found.st_mode ^ tracked.mode) & stat.S_IXUSR)

    def _tree(self) -> bytes:
        """Return the id of the tree that a commit would have now. The index is in the order of trees."""
        folders: list[tuple[bytes, list[bytes]]] = [(b"", [])]

        def close() -> bytes:
            prefix, lines = folders.pop()
            body = b"".join(lines)
            tree = self._hash(b"tree %d\0%s" % (len(body), body)).digest()
            if folders:
                folders[-1][1].append(b"40000 %s\0%s" % (prefix[len(folders[-1][0]) : -1], tree))
            return tree

        for path, tracked in self.paths.items():
            while not path.startswith(folders[-1][0]):
                close()
            *parents, name = path[len(folders[-1][0]) :].rstrip(b"/").split(b"/")
            for parent in parents:
                folders.append((folders[-1][0] + parent + b"/", []))
            folders[-1][1].append(b"%o %s\0%s" % (tracked.mode, name, tracked.blob))
        while len(folders) > 1:
            close()
        return close()


def _parse(data: bytes, width: int) -> tuple[dict[bytes, Tracked], bytes | None]:
    """Return an index's paths and, if it is split, the id of the file that has the rest."""
    signature, version, count = struct.unpack_from(">4sII", data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("unknown index")
    head, at, path, paths = struct.Struct(f">4I8xI8xI{width}sH"), 12, b"", {}
    for _ in range(count):
        changed, changed_ns, modified, modified_ns, mode, size, blob, flags = head.unpack_from(data, at)
        start, at, passed_over = at, at + head.size, flags & _ASSUMED_UNCHANGED
        if flags & _EXTENDED:
            passed_over |= int.from_bytes(data[at : at + 2]) & _NOT_CHECKED_OUT
            at += 2
        dropped, at = offset_number(data, at) if version == 4 else (len(path), at)
        end = data.index(b"\0", at)
        path = path[: len(path) - dropped] + data[at:end]
        at = end + 1 if version == 4 else start + ((end - start + 8) & ~7)
        stamp = changed * 10**9 + changed_ns, modified * 10**9 + modified_ns, size
        paths[path] = Tracked(mode, blob, None if passed_over else stamp)
    while at < len(data) - width:
        name, size = struct.unpack_from(">4sI", data, at)
        if name == b"link":
            return paths, data[at + 8 : at + 8 + width]
        at += 8 + size
    return paths, None
