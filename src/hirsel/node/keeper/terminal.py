"""This module gives a rank a terminal, whose output goes to the rank's log like any other."""

from __future__ import annotations

import contextlib
import os
import termios

from hirsel.node.keeper.poller import Poller
from hirsel.node.keeper.stdin import Stdin

_AT_ONCE = 64
"""The keeper turns to its other ranks after this many reads."""


class Terminal(Stdin):
    """This is a pseudo-terminal that serves as all three of a rank's standard streams."""

    def __init__(self, log: int, size: tuple[int, int]) -> None:
        # The far end is held open too, or reading would fail whenever no process had it.
        master, self._far = os.openpty()
        super().__init__(master)
        self.path = os.ttyname(self._far)
        self._screen, self._log = os.dup(master), os.dup(log)
        self._poller: Poller | None = None
        self.resize(size)

    def watch(self, poller: Poller) -> None:
        self._poller = poller
        poller.set(self._screen, self._copy)

    def resize(self, size: tuple[int, int]) -> None:
        if self.descriptor is not None:
            termios.tcsetwinsize(self.descriptor, size)

    def close(self) -> None:
        """Hang up."""
        if self.descriptor is not None:
            self._copy()
            if self._poller:
                self._poller.forget(self._screen)
            for descriptor in (self._screen, self._far, self._log):
                os.close(descriptor)
        super().close()

    def _copy(self) -> None:
        with contextlib.suppress(OSError):  # nothing is left, or the disk is full
            for _ in range(_AT_ONCE):
                os.write(self._log, os.read(self._screen, 2**16))
