"""This module finds and reads the processes of ranks that have no cgroup with a memory controller."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from hirsel.node.keeper import processes
from hirsel.node.keeper.reading import read_field, read_start
from hirsel.node.launch.protocol import RunningRank
from hirsel.node.usage.shared_pages import Resident

Key = tuple[int, int]
"""This is a rank's ticket and number."""
_TICK = 1 / os.sysconf("SC_CLK_TCK")


@dataclass(slots=True)
class Member:
    """This is one process of a rank, as it was last read."""

    rank: Key
    stat: bytes = b""
    cpu_seconds: float = 0.0
    """This includes the children that it has waited for."""
    resident: Resident | None = None
    """It is `None` for a process that has exited."""


class ProcessTable:
    """This table remembers whose each process is, so that only ranks' processes and new ones are read."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, int], Member | None] = {}
        """A process is known by its folder's name and inode, since a later one with its pid has another."""
        self._ranks: set[Key] = set()

    def read(self, ranks: Sequence[RunningRank]) -> dict[Key, dict[int, Member]]:
        found: dict[Key, dict[int, Member]] = {(rank.ticket, rank.rank): {} for rank in ranks}
        if not ranks:
            return found
        with os.scandir("/proc") as entries:
            listed = [(entry.name, entry.inode()) for entry in entries if entry.name.isdigit()]
        # What was nobody's may belong to a rank that has only now become known.
        if found.keys() - self._ranks:
            self._known = {process: member for process, member in self._known.items() if member}
        self._ranks, known = set(found), self._known
        self._known = {process: known[process] for process in listed if process in known}
        if len(self._known) < len(listed):
            self._assign([process for process in listed if process not in known], ranks)
        for (name, _), member in self._known.items():
            if member and member.rank in found:
                _refresh(name, member)
                if member.stat:
                    found[member.rank][int(name)] = member
        return found

    def _assign(self, new: list[tuple[str, int]], ranks: Sequence[RunningRank]) -> None:
        """Give each new process to its parent's rank. An orphan is a keeper's child, and goes by its mark."""
        owners = {int(name): member.rank for (name, _), member in self._known.items() if member}
        by_session = {(rank.keeper, rank.pid): (rank.ticket, rank.rank) for rank in ranks}
        by_mark = {(rank.keeper, rank.mark): (rank.ticket, rank.rank) for rank in ranks}
        keepers = {rank.keeper for rank in ranks}
        table = [found for name, _ in new if (found := processes.process(int(name)))]
        for each in table:
            if each.parent in keepers:
                marks = (by_mark.get((each.parent, mark)) for mark in processes.marks_of(each.pid))
                if key := by_session.get((each.parent, each.session)) or next(filter(None, marks), None):
                    owners[each.pid] = key
        children = processes.by_parent(table)
        unvisited = [pid for pid in children if pid in owners]
        while unvisited:
            for child in children.pop(parent := unvisited.pop(), ()):
                owners[child.pid] = owners[parent]
                unvisited.append(child.pid)
        parents, alive = {each.pid: each.parent for each in table}, {int(name) for name, _ in self._known}
        for name, inode in new:
            if key := owners.get(int(name)):
                self._known[name, inode] = Member(key)
            elif (above := parents.get(int(name))) in parents or above in alive or above == 0:
                self._known[name, inode] = None  # but one whose parent has just gone is looked at again


def _refresh(name: str, member: Member) -> None:
    stat = read_start(f"/proc/{name}/stat", 1024)
    if stat == member.stat:
        return
    member.stat, before, member.resident = stat, member.resident, None
    if len(fields := stat.rpartition(b") ")[2].split(b" ", 22)) < 22:
        return
    member.cpu_seconds = sum(map(int, fields[11:15])) * _TICK
    faults = int(fields[7]) + int(fields[9])
    status = read_start(f"/proc/{name}/status", 4096)
    if (anonymous := read_field(status, b"RssAnon:")) is not None:
        member.resident = Resident(anonymous * 1024, (read_field(status, b"RssShmem:") or 0) * 1024, faults)
    elif int(fields[17]) > 1:  # only its first thread has exited, and that one's file shows no memory
        member.resident = before
