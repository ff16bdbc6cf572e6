"""This module writes files that are durable once they are closed."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os

from hirsel.checkpoint.format.names import UNFINISHED
from hirsel.model.units import MIB

_LONGEST_WRITE = 64 * MIB
_NEW = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW


def sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems sync only files
            raise
    finally:
        os.close(descriptor)


def make_folders(path: str) -> None:
    """Make the folder and its parents, so that they survive a power cut."""
    if not os.path.isdir(path):
        make_folders(parent := os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        with contextlib.suppress(PermissionError):
            sync_folder(parent)


def begin_generation(path: str) -> None:
    """Make a save's folder. Every rank does so, as NFS may not yet show it what another host made."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(path)
    os.close(os.open(os.path.join(path, UNFINISHED), _NEW, 0o666))


class NewFile:
    """This is a new file, which never overwrites another and is synced when it is closed.

    `direct` skips the page cache where it can, and needs page-aligned writes.
    """

    def __init__(self, path: str, direct: bool) -> None:
        self._descriptor = os.open(path, _NEW | os.O_EXCL, 0o666)
        self._direct = False
        if direct:
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT)
                self._direct = True

    def __enter__(self) -> NewFile:
        return self

    def write(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data[:_LONGEST_WRITE]) :]
            except OSError as error:
                if not self._direct or error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, 0)
                self._direct = False

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if failure is None:
                os.fsync(self._descriptor)
        finally:
            os.close(self._descriptor)
