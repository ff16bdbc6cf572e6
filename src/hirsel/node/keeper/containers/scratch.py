"""Each container has a temporary folder, which also tells the next keeper what a dead one left to remove."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

import msgspec

from hirsel.node.keeper import processes
from hirsel.node.keeper.reading import read_start
from hirsel.node.keeper.sessions import Duplicate, Open, start_session

_REMOVAL = b"/removal"
_REMOVE = b'"$@"; chmod -R u+rwX "$0"; exec rm -rf "$0"'
_QUIET = (Open(0, b"/dev/null", os.O_RDWR), Duplicate(1, 0), Duplicate(2, 0))
_Removal = tuple[list[bytes], dict[bytes, bytes]]


class ScratchFolders:
    """This class makes the folders, and has other processes delete them, so that the keeper never waits."""

    def __init__(self, mark_base: int) -> None:
        self._top = os.fsencode(os.path.abspath(os.environ.get("TMPDIR") or "/tmp"))
        self._prefix = b"hirsel-container-%x-" % (mark_base >> 32)
        with contextlib.suppress(OSError), os.scandir(self._top) as entries:
            for entry in entries:
                named = entry.name.startswith(self._prefix) and not entry.is_symlink()
                if named and entry.stat().st_uid == os.geteuid():
                    remove(entry.path, container_too=True)

    def make(self) -> bytes:
        os.mkdir(path := b"%s/%s%s" % (self._top, self._prefix, os.urandom(6).hex().encode()), 0o700)
        return path


def note_removal(folder: bytes, argv: Sequence[bytes], env: dict[bytes, bytes]) -> None:
    """Store the command that removes the container, for when its runtime is killed before it can."""
    with open(folder + _REMOVAL, "wb") as file:
        file.write(msgspec.msgpack.encode((argv, env)))


def remove(folder: bytes, container_too: bool) -> None:
    argv, env = list[bytes](), {b"PATH": b"/usr/bin:/bin"}
    if container_too:
        with contextlib.suppress(msgspec.DecodeError):
            argv, env = msgspec.msgpack.decode(read_start(folder + _REMOVAL, 2**20), type=_Removal)
    with contextlib.suppress(OSError), processes.marked(processes.NOBODYS_MARK):
        start_session(b"/bin/sh", [b"sh", b"-c", b"cd /; " + _REMOVE, folder, *argv], env, _QUIET)
