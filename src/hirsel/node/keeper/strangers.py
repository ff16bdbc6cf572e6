"""A process that does not descend from the keeper never will, so a busy machine's others are read once."""

from __future__ import annotations

import os
from collections.abc import Container

from hirsel.node.keeper import processes
from hirsel.node.keeper.processes import Process

_NO_INODE = 1
"""The kernel lists a folder with this number when it has given it none."""


class Strangers:
    """This index remembers the processes that are known not to descend from this one."""

    def __init__(self) -> None:
        self._inodes: dict[int, int] = {}
        """The inode of each one's folder in /proc. A later process with its pid has another."""

    def read_others(self, skip: Container[int]) -> dict[int, list[Process]]:
        """Return, by parent, every process but these strangers and those in `skip`."""
        with os.scandir("/proc") as entries:
            listed = {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}
        known = self._inodes = dict(self._inodes.items() & listed.items())
        own = os.getpid()
        unread = (pid for pid in listed if pid not in known and pid not in skip and pid != own)
        children = processes.by_parent(filter(None, map(processes.process, unread)))
        # One whose parent has just gone is reached from no root, and so is read again.
        roots = [parent for parent in children if parent == 0 or parent in known]
        for pid in processes.with_descendants(roots, children):
            if listed.get(pid, _NO_INODE) != _NO_INODE:
                known[pid] = listed[pid]
        return children
