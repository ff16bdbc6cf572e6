"""The journal records what the keeper started and how that ended, until the controller has stored it.

It serves a keeper that follows this one. A failed write is let pass, so that a full disk stops no rank: the
marks alone are enough to find and end what a dead keeper left.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from typing import Literal

import msgspec

from hirsel.home.files import boot_id
from hirsel.model.errors import HirselError
from hirsel.model.messages import Ended, Message, Started
from hirsel.model.records import Exit, StopRequest
from hirsel.node.keeper import processes
from hirsel.node.keeper.cgroups import Cgroup
from hirsel.node.launch import protocol

VERSION = 1
"""It is raised only for a change that an earlier keeper would misread. New kinds of record need none."""
_COMPACT_AT = 2**20
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError)


class NewerJournal(HirselError):
    """A later release wrote the journal, so this keeper must neither act on it nor replace it."""


class Opened(Message, tag="Opened"):
    version: int
    boot: str


class Began(Message, tag="Began"):
    started: Started
    birth: int
    cgroup: str | None = None


class _Versioned(msgspec.Struct):
    """These two fields of the first record are the same in every version of the journal."""

    type: Literal["Opened"]
    version: int


_decode_frame = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_decode_version = msgspec.msgpack.Decoder(_Versioned).decode
_decode_record = msgspec.msgpack.Decoder(Opened | Began | Ended).decode


def _records(path: str) -> Iterator[Opened | Began | Ended]:
    """Yield each record that can be read. One that is unknown, or torn by a power cut, costs only itself."""
    try:
        with open(path, "rb") as file:
            frames = protocol.take_frames(bytearray(file.read()))
    except OSError:
        return
    encoded: list[msgspec.Raw] = []
    for frame in frames:
        with contextlib.suppress(*_UNREADABLE):
            encoded += _decode_frame(frame)
    with contextlib.suppress(*_UNREADABLE):
        if encoded and (version := _decode_version(encoded[0]).version) > VERSION:
            raise NewerJournal(
                f"the keeper's journal {path} has version {version}, from a newer release, and this one "
                f"reads version {VERSION}; upgrade Hirsel"
            )
    for record in encoded:
        with contextlib.suppress(*_UNREADABLE):
            yield _decode_record(record)


class Journal:
    """This is an append-only file of starts and exits, with a copy in memory, compacted as it grows."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._size = 0
        self._compact_at = 0
        self.same_boot = False
        """The journal was left by a keeper that ran since the machine last booted."""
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
        if self._descriptor is None or self._size > self._compact_at:
            self.rewrite()

    def rewrite(self) -> None:
        entries = [Opened(VERSION, boot_id()), *self.began.values(), *self.ended.values()]
        data = protocol.frame(entries)
        with contextlib.suppress(OSError):
            with open(self._path + ".new", "wb") as file:
                file.write(data)
            os.replace(self._path + ".new", self._path)
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
            self._size, self._compact_at = len(data), _COMPACT_AT + 2 * len(data)

    def take_over(self, mark_base: int) -> None:
        """End whatever an earlier keeper left running, and record those ranks as lost."""
        self.same_boot = same_boot = self._load() == boot_id()
        unended = [began for key, began in self.began.items() if key not in self.ended]
        for ended in () if same_boot else self.ended.values():
            ended.booted_at = None  # or the reboot would pass for a jump of the clock
        if os.path.exists(self._path):
            # After a reboot every pid in the journal belongs to someone else.
            _end_survivors(unended if same_boot else [], mark_base)
        halt = StopRequest(
            "fault", "its keeper died" if same_boot else "its node rebooted", keeper_lost=same_boot
        )
        for began in unended:
            self._remember(Ended(began.started.ticket, began.started.rank, Exit(at=time.time(), halt=halt)))
        self.rewrite()
        # Most of these exits were stored long ago. Once told so, it must not pass them on to a third keeper.
        self._compact_at = 0

    def _remember(self, entry: Began | Ended) -> None:
        if isinstance(entry, Began):
            self.began[entry.started.ticket, entry.started.rank] = entry
        else:
            self.ended[entry.ticket, entry.rank] = entry

    def _load(self) -> str | None:
        boot = None
        for record in _records(self._path):
            if isinstance(record, Opened):
                boot = record.boot
            else:
                self._remember(record)
        return boot


def _end_survivors(unended: list[Began], mark_base: int) -> None:
    leaders = {(began.started.pid, began.birth) for began in unended}
    cgroups = [Cgroup(began.cgroup) for began in unended if began.cgroup]
    # What has had SIGKILL runs no more code, so one stuck in a driver is not waited for without end.
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        table = [found for found in processes.all_processes() if not found.dead]
        roots = [
            found.pid
            for found in table
            if (found.pid, found.birth) in leaders
            or any(m >> 32 == mark_base >> 32 for m in processes.marks_of(found.pid))
        ]
        ours = {os.getpid(), os.getppid()}  # a job may itself have started the agent
        family = processes.with_descendants(roots, processes.by_parent(table))
        if not (doomed := family.union(*(each.members() for each in cgroups)) - ours):
            break
        processes.send_signal(doomed, signal.SIGKILL)
        time.sleep(0.01)
    for cgroup in cgroups:
        cgroup.remove()
