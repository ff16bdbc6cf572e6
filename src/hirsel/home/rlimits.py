"""This module reads and sets a process's resource limits, with `UNLIMITED` as the highest of them."""

from __future__ import annotations

import resource

from hirsel.model.jobs.rlimits import RESOURCES, UNLIMITED


def get_limit(number: int, pid: int = 0) -> tuple[int, int]:
    """Return the soft and the hard limit."""
    soft, hard = resource.prlimit(pid, number)
    return soft if 0 <= soft < UNLIMITED else UNLIMITED, hard if 0 <= hard < UNLIMITED else UNLIMITED


def set_limit(number: int, soft: int, hard: int) -> None:
    infinite = resource.RLIM_INFINITY
    resource.setrlimit(
        number, (soft if soft < UNLIMITED else infinite, hard if hard < UNLIMITED else infinite)
    )


def own_soft_limits() -> dict[str, int | None]:
    """Return this process's soft limits as a submission holds them."""
    return {
        name: soft if 0 <= (soft := resource.getrlimit(number)[0]) < UNLIMITED else None
        for name, number in RESOURCES.items()
    }
