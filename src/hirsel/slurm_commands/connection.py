"""This module finds the pool for a command."""

from __future__ import annotations

from hirsel.client.line import Line


def connect(start: bool = False) -> Line:
    """Return a line to the pool. With `start`, a private pool is started if none runs."""
    line = Line(None)
    line.reach(start)
    return line
