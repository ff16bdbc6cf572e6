"""This module finds the pool for a command."""

from __future__ import annotations

import os

from hirsel.client.line import Line


def line() -> Line:
    """Return a line that is not yet connected. Within a batch job, it leads to the job's own pool."""
    made = Line(os.environ.get("HIRSEL_SLURM_POOL"))
    made.within_job = {"HIRSEL_SLURM_POOL", "HIRSEL_JOB_ID"} <= os.environ.keys()
    return made


def connect(start: bool = False) -> Line:
    """Return a line to the pool. With `start`, a private pool is started if none runs."""
    (connected := line()).reach(start)
    return connected
