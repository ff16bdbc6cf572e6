"""This module gives a rank a terminal, whose output goes to the rank's log like any other."""

from __future__ import annotations

import os
import termios

from hirsel.node.keeper.output.rank_output import RankOutput
from hirsel.node.keeper.stdin import Stdin


class Terminal(Stdin):
    """This is a pseudo-terminal that serves as all three of a rank's standard streams."""

    def __init__(self, output: RankOutput, size: tuple[int, int]) -> None:
        # The far end is held open too, or reading would fail whenever no process had it.
        master, self._far = os.openpty()
        super().__init__(master)
        self.path = os.ttyname(self._far)
        self._output = output
        output.add_source(0, os.dup(master))
        self.resize(size)

    def resize(self, size: tuple[int, int]) -> None:
        if self.descriptor is not None:
            termios.tcsetwinsize(self.descriptor, size)

    def close(self) -> None:
        """Hang up."""
        if self.descriptor is not None:
            self._output.drain()
            os.close(self._far)
        super().close()
