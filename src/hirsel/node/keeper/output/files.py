"""This module creates the files of ranks' output, and writes those that `--output` and `--error` name."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import time
from collections.abc import Callable

from hirsel.home.output_times import ENTRY
from hirsel.node.keeper.programs import CannotStart, shown

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
RETRY_INTERVAL = 0.2
_TIMES_SPACING = 1e-6
"""Each time that is noted makes the next wait this much longer, so that their file grows ever more slowly."""
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK  # a FIFO with no reader is refused


def create_private(path: str) -> int:
    """Create an empty file that only this user can read, and any folders that it lacks."""
    flags = _APPEND | os.O_CREAT | os.O_TRUNC
    try:
        descriptor = os.open(path, flags, 0o600)
    except FileNotFoundError:
        _make_folder(os.fsencode(os.path.dirname(path)), 0o077)
        descriptor = os.open(path, flags, 0o600)
    with contextlib.suppress(OSError):  # the loop takes on a job's umask while it starts a rank
        os.fchmod(descriptor, 0o600)
    return descriptor


def _make_folder(path: bytes, umask: int) -> None:
    with contextlib.suppress(FileExistsError):
        try:
            os.mkdir(path, 0o777 & ~umask)
        except FileNotFoundError:
            _make_folder(os.path.dirname(path), umask)
            os.mkdir(path, 0o777 & ~umask)
        _apply_umask(path, 0o777, umask)


def _apply_umask(path: bytes, mode: int, umask: int) -> None:
    """Give a new file the mode that the job's umask would have. A default ACL outranks any umask."""
    with contextlib.suppress(OSError):
        if umask != 0o077 and "system.posix_acl_default" in os.listxattr(os.path.dirname(path)):
            return
    with contextlib.suppress(OSError):  # some file systems have no modes
        os.chmod(path, os.stat(path).st_mode & stat.S_ISGID | mode & ~umask)


class OutputFile:
    """This is a file of the user's choosing. It gets every byte, and waits for room if its disk is full."""

    def __init__(self, path: bytes, umask: int, times_path: str) -> None:
        self.path, self._times_path = path, times_path
        self._times: int | None = None
        self._noted, self._noted_at = 0, 0.0
        try:
            try:
                self._descriptor = os.open(path, _APPEND)
            except FileNotFoundError:
                if not os.path.isdir(os.path.dirname(path)):
                    _make_folder(os.path.dirname(path), umask)
                self._descriptor = os.open(path, _APPEND | os.O_CREAT, 0o666)
                _apply_umask(path, 0o666, umask)
            os.set_blocking(self._descriptor, True)
            found = os.fstat(self._descriptor)
        except OSError as error:
            raise CannotStart(126, f"cannot write {shown(path)}: {error.strerror}") from None
        self._regular = stat.S_ISREG(found.st_mode)
        self.start = found.st_size if self._regular else 0

    def write(self, at: float, data: bytes, warn: Callable[[str], None]) -> None:
        if self._regular and abs(at - self._noted_at) >= self._noted * _TIMES_SPACING:
            self._note_time(at)
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(self._descriptor, view) :]
            except OSError as error:
                if error.errno not in NO_ROOM or not self._regular:
                    raise
                warn(f"it had to wait for room to write {shown(self.path)}: {error.strerror}")
                time.sleep(RETRY_INTERVAL)

    def _note_time(self, at: float) -> None:
        """Note when the next bytes were read. The file itself matters more, so a failure is let pass."""
        self._noted, self._noted_at = self._noted + 1, at
        with contextlib.suppress(OSError):
            if self._times is None:
                self._times = create_private(self._times_path)
            os.write(self._times, ENTRY.pack(self.size(), at))

    def size(self) -> int:
        with contextlib.suppress(OSError):
            return os.fstat(self._descriptor).st_size if self._regular else 0
        return 0

    def close(self) -> None:
        if self._times is not None:
            with contextlib.suppress(OSError):
                os.close(self._times)
        os.close(self._descriptor)
