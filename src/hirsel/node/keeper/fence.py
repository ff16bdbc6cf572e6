"""The fence stops ranks when the controller has been silent so long that it may start them elsewhere.

The kernel stands behind it: it wakes a keeper that is stopped, and kills the ranks of one that dies.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import math
import os
import signal
import socket
import struct
import time
from collections.abc import Iterable

from hirsel.node.keeper.rank import Rank
from hirsel.node.launch.protocol import clock

_TIMER_ABSTIME = 1


class Fence:
    """The fence holds the time at which ranks must be frozen, and the kernel's guards behind that."""

    def __init__(self) -> None:
        self._at = math.inf
        self._alarm: _Alarm | None = None
        self._tripwires: dict[Rank, tuple[socket.socket, socket.socket]] = {}

    @property
    def reached(self) -> bool:
        return clock() >= self._at

    def next_deadline(self) -> float:
        return math.inf if self.reached else self._at

    def move(self, at: float, running: Iterable[Rank]) -> None:
        """Set the deadline. The controller's own node has none, as its ranks are never written off."""
        self._at, self._alarm = at, self._alarm or _Alarm()
        self._alarm.set(at)
        for rank in running:
            self.guard(rank)

    def guard(self, rank: Rank) -> None:
        if self._at < math.inf and rank.start.requeue and rank not in self._tripwires:
            with contextlib.suppress(OSError):  # its process group has gone already
                self._tripwires[rank] = tripwire(rank.leader.pid)

    def release(self, rank: Rank) -> None:
        """Drop a rank's tripwire. All of its processes have gone, so the signal finds nobody."""
        for end in self._tripwires.pop(rank, ()):
            end.close()


def tripwire(group: int) -> tuple[socket.socket, socket.socket]:
    """Make two sockets. When one is closed, as by this process's death, the other SIGKILLs the group."""
    ends = socket.socketpair()
    with contextlib.ExitStack() as undo:
        for end in ends:
            undo.enter_context(end)
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        for end in ends:
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        undo.pop_all()
    return ends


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
