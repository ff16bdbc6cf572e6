"""The keeper's record on disk of what it started and how that ended, until the controller has stored it.

It serves a keeper that follows this one. A failed write is let pass, so that a full disk stops no
rank: the marks alone are enough to find and end what a dead keeper left.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time

import msgspec

from hirsel.home.files import boot_id
from hirsel.model.messages import Ended, Message, Started
from hirsel.model.records import Exit, Halt
from hirsel.node.keeper import processes, protocol
from hirsel.node.keeper.cgroups import Cgroup

_COMPACT_AT = 2**20


class Opened(Message):
    version: int
    boot: str


class Began(Message):
    started: Started
    birth: int
    cgroup: str | None = None


class Journal:
    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._size = 0
        self._rewritten = 0
        self.began: dict[tuple[int, int], Began] = {}
        self.ended: dict[tuple[int, int], Ended] = {}

    def add(self, entry: Began | Ended, durable: bool = False) -> None:
        self._remember(entry)
        if self._descriptor is not None:
            data = protocol.frame([entry])
            self._size += len(data)
            try:
                whole = os.write(self._descriptor, data) == len(data)
                if durable:
                    os.fdatasync(self._descriptor)
            except OSError:
                whole = False
            if not whole:  # nothing may follow a torn entry
                os.close(self._descriptor)
                self._descriptor = None

    def forget(self, keys: list[tuple[int, int]]) -> None:
        for key in keys:
            if self.ended.pop(key, None):
                self.began.pop(key, None)
        if self._descriptor is None or self._size > _COMPACT_AT + 2 * self._rewritten:
            self.rewrite()

    def rewrite(self) -> None:
        entries = [Opened(protocol.VERSION, boot_id()), *self.began.values(), *self.ended.values()]
        data = protocol.frame(entries)
        with contextlib.suppress(OSError):
            with open(self._path + ".new", "wb") as file:
                file.write(data)
            os.replace(self._path + ".new", self._path)
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
            self._size = self._rewritten = len(data)

    def take_over(self, mark_base: int) -> None:
        """End whatever an earlier keeper left running, and record those ranks as lost."""
        same_boot = self._load() == boot_id()
        unended = [began for key, began in self.began.items() if key not in self.ended]
        if os.path.exists(self._path):
            # After a reboot every pid in the journal belongs to someone else.
            _end_survivors(unended if same_boot else [], mark_base)
        halt = Halt("fault", "its keeper died" if same_boot else "its node rebooted")
        for began in unended:
            self._remember(Ended(began.started.ticket, began.started.rank, Exit(at=time.time(), halt=halt)))
        self.rewrite()

    def _remember(self, entry: Began | Ended) -> None:
        if isinstance(entry, Began):
            self.began[entry.started.ticket, entry.started.rank] = entry
        else:
            self.ended[entry.ticket, entry.rank] = entry

    def _load(self) -> str | None:
        boot = None
        # A power cut leaves the end torn or zeroed; what comes before it still counts.
        with contextlib.suppress(OSError, msgspec.DecodeError), open(self._path, "rb") as file:
            for frame in protocol.take_frames(bytearray(file.read())):
                for entry in msgspec.msgpack.decode(frame, type=list[Opened | Began | Ended]):
                    if isinstance(entry, Opened):
                        boot = entry.boot
                    else:
                        self._remember(entry)
        return boot


def _end_survivors(unended: list[Began], mark_base: int) -> None:
    leaders = {(began.started.pid, began.birth) for began in unended}
    cgroups = [Cgroup(began.cgroup) for began in unended if began.cgroup]
    # What has had SIGKILL runs no more code, so one stuck in a driver is not waited for without end.
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        table = {pid: found for pid, found in processes.all_processes().items() if not found.dead}
        roots = [
            pid
            for pid, found in table.items()
            if (pid, found.birth) in leaders
            or any(m >> 32 == mark_base >> 32 for m in processes.marks_of(pid))
        ]
        ours = {os.getpid(), os.getppid()}  # a job may itself have started the agent
        doomed = processes.with_descendants(roots, table).union(*(c.members() for c in cgroups)) - ours
        if not doomed:
            break
        processes.send_signal(doomed, signal.SIGKILL)
        time.sleep(0.01)
    for cgroup in cgroups:
        cgroup.remove()
