"""This module has the kernel kill process groups if the keeper dies.

A tripwire is a pair of sockets. When one is closed, as by this process's death, the other SIGKILLs a group.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import socket
from collections.abc import Iterable, KeysView


class Tripwires:
    """This holds one tripwire for each of some process groups. Dropping it kills them, as `trip` does."""

    def __init__(self) -> None:
        self._ends: dict[int, tuple[socket.socket, socket.socket]] = {}

    @property
    def groups(self) -> KeysView[int]:
        return self._ends.keys()

    def add(self, group: int) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:  # the group may have gone already
            ends = socket.socketpair()
            for end in ends:
                undo.enter_context(end)
            for end in ends:
                fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            for end in ends:
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
            undo.pop_all()
            self._ends[group] = ends

    def take_over(self, other: Tripwires) -> None:
        """Move all of the other's tripwires here."""
        self._ends |= other._ends
        other._ends = {}

    def trip(self, groups: Iterable[int] | None = None) -> None:
        """Kill these groups, or by default all, and forget them."""
        for group in list(self._ends if groups is None else groups):
            for end in self._ends.pop(group):
                end.close()

    def disarm(self, groups: Iterable[int] | None = None) -> None:
        """Forget these groups, or by default all, and leave them running."""
        chosen = list(self._ends if groups is None else groups)
        for group in chosen:
            for end in self._ends[group]:
                fcntl.fcntl(end, fcntl.F_SETFL, 0)
        self.trip(chosen)
