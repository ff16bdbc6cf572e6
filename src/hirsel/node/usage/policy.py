"""This module decides when a node is short of RAM, and which jobs are stopped for that."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from hirsel.model.units import GIB, MIB, format_apart, format_size


class Headroom(NamedTuple):
    """This is how much more RAM can be had, of a machine's total or of a cgroup's limit."""

    free: int
    total: int

    @property
    def reserve(self) -> int:
        """Return the RAM to keep free, which is the time there is to act before the kernel does."""
        return min(2 * GIB, max(self.total // 20, min(256 * MIB, self.total // 8)))

    @property
    def spare(self) -> int:
        return self.free - self.reserve

    @property
    def critical(self) -> bool:
        """Say whether so little is left that no job can be given grace time."""
        return self.free < self.reserve // 2


class JobRam(NamedTuple):
    """This is the RAM of one attempt's ranks on this node."""

    ticket: int
    used: int
    requested: int
    excess: int
    """This is summed over the ranks that are over, so one rank's unused RAM is not another's."""


def to_stop(jobs: Iterable[JobRam], missing: int, least_excess: int = 0) -> list[JobRam]:
    """Return the jobs to stop in order to free `missing` bytes, the one furthest over first.

    If all their excess together is less than that, or than `least_excess`, they are not why the node is
    short, and none is stopped.
    """
    over = sorted((job for job in jobs if job.excess > 0), key=lambda job: (-job.excess, -job.ticket))
    if sum(job.excess for job in over) < max(missing, least_excess):
        return []
    chosen = []
    for job in over:
        if missing <= 0:
            break
        chosen.append(job)
        missing -= job.used
    return chosen


def shortage_reason(node: str, job: JobRam, offered: int | None = None) -> str:
    """Say why a job is stopped. `offered` is given where the machine has RAM left, but not for jobs."""
    limit = f" (its jobs passed the {format_size(offered)} that it offers)" if offered is not None else ""
    cause = f"node {node} ran short of RAM{limit}, and it was the furthest over its --mem"
    if not job.requested:
        return f"{cause}: it used {format_size(job.used)}, and asked for none"
    used, requested = format_apart(job.used, job.requested)
    return f"{cause}: it used {used}, and asked for {requested}"


def overrun_reason(node: str, peak: int, requested: int) -> str:
    most, asked = format_apart(peak, requested)
    return (
        f"it went over its --mem, which node {node} enforces: its peak was {most}, and it asked for {asked}"
    )
