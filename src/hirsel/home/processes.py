"""This module finds a home's daemons and keepers by their command lines.

Their locks are the usual way, but those are gone with a deleted home, and are kept under the host's name.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

DAEMON, KEEPER = "hirsel.daemon", "hirsel.node.keeper"


class OwnProcess(NamedTuple):
    pid: int
    module: str
    home: str
    user: str | None
    """It is set for the keeper of one user of a shared pool."""


def own_processes() -> Iterator[OwnProcess]:
    """Yield this user's daemons and keepers on this machine, whatever their homes."""
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            with open(f"/proc/{pid}/cmdline", "rb", buffering=0) as file:
                words = os.fsdecode(file.read(8192)).split("\0")
            if words[1:3] != ["-P", "-m"] or len(words) < 6 or words[3] not in (DAEMON, KEEPER):
                continue
            user = words[5] if words[3] == KEEPER and words[5] else None
            ours = os.geteuid() == 0 if user else os.stat(f"/proc/{pid}").st_uid == os.geteuid()
            if ours and pid != os.getpid() and _is_on_this_machine(pid):
                yield OwnProcess(pid, words[3], words[4], user)


def processes_of(home: str, module: str) -> list[OwnProcess]:
    home = os.path.realpath(home)
    return [each for each in own_processes() if each.module == module and os.path.realpath(each.home) == home]


def _is_on_this_machine(pid: int) -> bool:
    """A container's processes show here too, and may use the same paths. It has a network of its own."""
    return os.stat(f"/proc/{pid}/net/unix").st_ino == os.stat("/proc/self/net/unix").st_ino
