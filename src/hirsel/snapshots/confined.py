"""This module reaches paths within one folder, and never follows a link or leaves the folder."""

from __future__ import annotations

import contextlib
import errno
import os
from typing import Self

from hirsel.model.snapshots import Piece
from hirsel.model.text import printable, readable
from hirsel.snapshots.manifest import is_name

_FOLDER = os.O_PATH | os.O_DIRECTORY


class Confined:
    """This is an open folder. Each path is opened one name at a time, from the folder before it."""

    def __init__(self, folder: bytes, umask: int | None = None) -> None:
        """What is unpacked gets its mode by `umask`, or else by this process's own."""
        self._umask = umask
        self._top = os.open(folder, _FOLDER)
        self._last: tuple[list[bytes], int] = [], os.dup(self._top)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._last[1])
        os.close(self._top)

    def locate(self, path: bytes, make: bool = False) -> tuple[int, bytes]:
        """Return the path's folder, which is open until the next call, and its name there."""
        *parents, name = names = path.split(b"/")
        if not all(map(is_name, names)):
            raise OSError(errno.EINVAL, "it is not a path within the folder")
        if parents != self._last[0]:
            folder = os.dup(self._top)
            for parent in parents:
                try:
                    inner = _enter(folder, parent, make)
                finally:
                    os.close(folder)
                folder = inner
            os.close(self._last[1])
            self._last = parents, folder
        return self._last[1], name

    def unpack(self, piece: Piece) -> os.stat_result | None:
        """Write one piece of a snapshot, and return the state of the file or link that it leaves."""
        folder, name = self.locate(piece.path)
        if piece.kind == "ignored":
            return None
        if piece.kind == "folder":
            os.mkdir(name, dir_fd=folder)
            if self._umask is not None:
                os.chmod(name, 0o700 | 0o777 & ~self._umask, dir_fd=folder)
            return None
        if piece.kind == "link":
            os.symlink(piece.data, name, dir_fd=folder)
            return os.lstat(name, dir_fd=folder)
        flags = os.O_WRONLY | os.O_NOFOLLOW | (0 if piece.offset else os.O_CREAT | os.O_EXCL)
        mode = 0o777 if piece.kind == "program" else 0o666
        descriptor = os.open(name, flags, mode, dir_fd=folder)
        try:
            if self._umask is not None:
                os.fchmod(descriptor, mode & ~(self._umask & 0o077))
            done = 0
            while done < len(piece.data):
                done += os.pwrite(descriptor, memoryview(piece.data)[done:], piece.offset + done)
            # An earlier time shows a change by the job, however soon that comes and however coarse the clock.
            earlier = os.fstat(descriptor).st_mtime - 4
            os.utime(descriptor, (earlier, earlier))
            return os.fstat(descriptor)
        finally:
            os.close(descriptor)


def _enter(folder: int, name: bytes, make: bool) -> int:
    if make:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, dir_fd=folder)
    try:
        return os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=folder)
    except NotADirectoryError:
        raise OSError(
            errno.ENOTDIR, f"{printable(readable(name))} is a link or a file, not a folder"
        ) from None
