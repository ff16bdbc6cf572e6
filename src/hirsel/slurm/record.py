"""This module reads what a Slurm pool's home records of the allocation that it last ran in."""

from __future__ import annotations

import os
from typing import Any

from hirsel.home.layout import real_slurm_job


def is_slurms(record: dict[str, Any]) -> bool:
    """Say whether the record is that of a pool which runs in Slurm's allocations."""
    return "slurm" in record


def is_ours(record: dict[str, Any]) -> bool:
    """Say whether this process is in the very allocation that the record names."""
    from hirsel.slurm.allocation import Allocation

    here = Allocation.here()
    return here is not None and record["slurm"].get("run") == here.run


def may_still_run(record: dict[str, Any]) -> bool:
    """Say whether the pool's jobs may be running: its allocation lives, and it was not brought down."""
    if record.get("state") == "down":
        return False
    from hirsel.slurm.allocation import is_over

    job = record["slurm"]["job"]
    if job == real_slurm_job(os.environ) and "HIRSEL_JOB_ID" not in os.environ:
        return is_ours(record)
    return not is_over(job)
