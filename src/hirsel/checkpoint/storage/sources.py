"""This module defines where checkpoints are read from. A resume reads through `Source` and no other way."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import Protocol

from hirsel.checkpoint.format.names import MANIFEST, UNFINISHED, generation_named, is_ours
from hirsel.checkpoint.storage.writing import make_folders, sync_folder

NOT_A_FILE = -1
"""This is listed as the size of a link, a pipe, or anything else that stands in a file's place."""


class Source(Protocol):
    """A source is one disk's copy of a checkpoint folder. Several threads may read at once.

    Each method raises `OSError` when it fails, and must not wait for ever. A source that exists but cannot
    be reached raises from `files`. That is not the same as an empty one: it keeps a run from starting afresh.
    """

    @property
    def name(self) -> str:
        """Return a name for messages, such as `node gpu-3`."""

    def files(self) -> dict[str, int]:
        """Return the size of each file, by `GENERATION/FILE`. There are none if the folder was never made."""

    def read(self, file: str, offset: int, into: memoryview) -> None:
        """Fill all of `into`, from `offset` bytes into `GENERATION/FILE`."""

    def remove(self, generation: str) -> None:
        """Remove one checkpoint, if it is there."""


class Folder:
    """This source is a folder that this process can open. No link in it is followed."""

    def __init__(self, path: str) -> None:
        self.name = self.path = path

    @contextlib.contextmanager
    def _opened(self, generation: str) -> Iterator[int]:
        if not generation_named(generation):
            raise OSError(errno.EINVAL, "it is not a checkpoint's name")
        folder = os.open(os.path.join(self.path, generation), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            yield folder
        finally:
            os.close(folder)

    def files(self) -> dict[str, int]:
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return {}
        found = {}
        for generation in filter(generation_named, names):
            try:
                with self._opened(generation) as folder:
                    for name in filter(is_ours, os.listdir(folder)):
                        with contextlib.suppress(FileNotFoundError):
                            status = os.lstat(name, dir_fd=folder)
                            size = status.st_size if stat.S_ISREG(status.st_mode) else NOT_A_FILE
                            found[f"{generation}/{name}"] = size
            except FileNotFoundError:
                continue
            except OSError:  # something is there, so it must not look as if nothing were
                found[f"{generation}/{MANIFEST}"] = NOT_A_FILE
        return found

    def read(self, file: str, offset: int, into: memoryview) -> None:
        generation, _, name = file.partition("/")
        if not is_ours(name):
            raise OSError(errno.EINVAL, "it is not a checkpoint's file")
        with self._opened(generation) as folder:
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            while into:
                if not (count := os.preadv(descriptor, [into], offset)):
                    raise OSError(errno.ENODATA, "it is cut short")
                into, offset = into[count:], offset + count
        finally:
            os.close(descriptor)

    def write(self, file: str, offset: int, data: bytes, last: bool) -> None:
        """Write part of a copy, durably. It counts as unfinished until the last part of its manifest.

        The job's umask is not known here, so only the owner may read the copy.
        """
        generation, _, name = file.partition("/")
        if not (generation_named(generation) and is_ours(name)):
            raise OSError(errno.EINVAL, "it is not a checkpoint's file")
        make_folders(path := os.path.join(self.path, generation))
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with self._opened(generation) as folder:
            if MANIFEST in os.listdir(folder):  # an answer was lost, and the order repeated
                return
            os.close(os.open(UNFINISHED, flags, 0o600, dir_fd=folder))
            with open(
                os.open(UNFINISHED if name == MANIFEST else name, flags, 0o600, dir_fd=folder), "wb"
            ) as to:
                to.seek(offset)
                to.write(data)
                to.flush()
                os.fsync(to.fileno())
            if last and name == MANIFEST:
                os.rename(UNFINISHED, MANIFEST, src_dir_fd=folder, dst_dir_fd=folder)
        if last:
            sync_folder(path)

    def remove(self, generation: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._opened(generation) as folder:
            # In this order, a removal that is cut off leaves an unfinished save and not a damaged one.
            with contextlib.suppress(FileNotFoundError):
                os.rename(MANIFEST, UNFINISHED, src_dir_fd=folder, dst_dir_fd=folder)
            for name in sorted(filter(is_ours, os.listdir(folder)), key=UNFINISHED.__eq__):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=folder)
        with contextlib.suppress(OSError):  # a stranger's file keeps the folder
            os.rmdir(os.path.join(self.path, generation))
