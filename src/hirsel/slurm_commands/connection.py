"""This module finds the pool for a command."""

from __future__ import annotations

import os

from hirsel.client.line import Line


def line() -> Line:
    """Return a line that is not yet connected. Within a batch job, it leads to the job's own pool."""
    return Line(os.environ.get("HIRSEL_SLURM_POOL"))


def connect(start: bool = False) -> Line:
    """Return a line to the pool. With `start`, a private pool is started if none runs."""
    (connected := line()).reach(start)
    return connected
