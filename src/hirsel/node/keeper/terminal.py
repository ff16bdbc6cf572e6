"""A rank's terminal. What it shows goes to the rank's log, from which its user reads it like any output."""

from __future__ import annotations

import contextlib
import os
import termios

from hirsel.node.keeper.poller import Watch
from hirsel.node.keeper.stdin import Stdin

_AT_ONCE = 64
"""Reads before the keeper turns to its other ranks."""


class Terminal(Stdin):
    def __init__(self, log: int, size: tuple[int, int]) -> None:
        # The far end is held open too, or reading would fail whenever no process had it.
        master, self._far = os.openpty()
        super().__init__(master)
        self.path = os.ttyname(self._far)
        self._screen, self._log = os.dup(master), os.dup(log)
        self._watch: Watch | None = None
        self.resize(size)

    def watch(self, watch: Watch) -> None:
        self._watch = watch
        watch.set(self._screen, self._copy)

    def resize(self, size: tuple[int, int]) -> None:
        if self.descriptor is not None:
            termios.tcsetwinsize(self.descriptor, size)

    def close(self) -> None:
        """Hang up."""
        if self.descriptor is not None:
            self._copy()
            if self._watch:
                self._watch.forget(self._screen)
            for descriptor in (self._screen, self._far, self._log):
                os.close(descriptor)
        super().close()

    def _copy(self) -> None:
        with contextlib.suppress(OSError):  # nothing is left, or the disk is full
            for _ in range(_AT_ONCE):
                os.write(self._log, os.read(self._screen, 2**16))
