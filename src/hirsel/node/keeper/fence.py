"""The fence stops ranks when the controller has been silent so long that it may start them elsewhere.

The kernel stands behind it: it wakes a keeper that is stopped, and kills the ranks of one that dies.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import signal
import struct
import time
from collections.abc import Collection, Iterable, Iterator, Sequence

from hirsel.node.keeper.driver import Driver
from hirsel.node.keeper.rank import Rank
from hirsel.node.keeper.tripwires import Tripwires
from hirsel.node.launch.protocol import clock

_TIMER_ABSTIME = 1
_SHORTEST_GAP, _LONGEST_GAP = 1.0, 30.0
"""A rank's process groups are looked up after a tenth of its age, within these bounds."""
_MOST_GROUPS = 64
"""No more of one rank's groups are guarded, since each takes two of the keeper's descriptors."""


class Fence:
    """The fence holds the time at which ranks must be frozen, and the kernel's guards behind that."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._at = driver, math.inf
        self._alarm: _Alarm | None = None
        self._tripwires: dict[Rank, Tripwires] = {}
        """This holds a tripwire for each process group of each rank."""
        self._looked_at = -math.inf

    @property
    def reached(self) -> bool:
        return clock() >= self._at

    def next_deadline(self) -> float:
        return math.inf if self.reached else self._at

    def move(self, at: float, running: Sequence[Rank]) -> None:
        """Set the deadline. The controller's own node has none, as its ranks are never written off."""
        self._at, self._alarm = at, self._alarm or _Alarm()
        self._alarm.set(at)
        for rank in running:
            self.guard(rank)
        now = clock()
        settled = [rank for rank in self._tripwires if now - rank.began >= _SHORTEST_GAP]
        youngest = now - max((rank.began for rank in settled), default=-math.inf)
        if settled and now - self._looked_at >= min(max(_SHORTEST_GAP, youngest / 10), _LONGEST_GAP):
            self._looked_at = now
            for rank, pids in self._driver.processes(settled, running).items():
                self._guard_groups(rank, {rank.leader.pid, *_groups_of(pids)})

    def guard(self, rank: Rank) -> None:
        if self._at < math.inf and rank.start.requeue and rank not in self._tripwires:
            self._guard_groups(rank, {rank.leader.pid})

    def _guard_groups(self, rank: Rank, groups: Collection[int]) -> None:
        """Guard just these groups. Launchers such as torchrun give each worker a group of its own."""
        guarded = self._tripwires.setdefault(rank, Tripwires())
        guarded.disarm(guarded.groups - groups)
        for group in sorted(groups):
            if group not in guarded.groups and len(guarded.groups) < _MOST_GROUPS:
                guarded.add(group)

    def release(self, rank: Rank) -> None:
        if guarded := self._tripwires.pop(rank, None):
            guarded.disarm()


def _groups_of(pids: Iterable[int]) -> Iterator[int]:
    """Yield these processes' groups, but never the keeper's, which a child shares until it has its own."""
    own = os.getpgrp()
    for pid in pids:
        with contextlib.suppress(OSError):
            if (group := os.getpgid(pid)) > 1 and group != own:
                yield group


class _Alarm:
    """This timer sends this process SIGCONT at a given time, and every second from then on."""

    def __init__(self) -> None:
        if signal.getsignal(signal.SIGCONT) == signal.SIG_DFL:  # a timer whose signal is ignored rests
            signal.signal(signal.SIGCONT, lambda *_: None)
        self._library, self._timer = ctypes.CDLL(None), ctypes.c_void_p()
        if not hasattr(self._library, "timer_create"):  # glibc before 2.34
            self._library = ctypes.CDLL("librt.so.1")
        event = struct.pack("Pi", 0, signal.SIGCONT).ljust(64, b"\0")
        self._made = self._library.timer_create(time.CLOCK_BOOTTIME, event, ctypes.byref(self._timer)) == 0

    def set(self, at: float) -> None:
        if self._made:
            times = struct.pack("4l", 1, 0, int(at), int(at % 1 * 1e9))
            self._library.timer_settime(self._timer, _TIMER_ABSTIME, times, None)
