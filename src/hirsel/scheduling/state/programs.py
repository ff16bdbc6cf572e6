"""This module holds the scheduler's memory for `--gpu auto`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from hirsel.model.jobs.spec import Factor, GpuRequest, ResourceRequest
from hirsel.model.programs import Program, Run, program_key


class Estimate(NamedTuple):
    """This is the share that some runs call for."""

    size: int
    reason: str
    trial: int | None = None
    """A smaller share that is worth trying, for a job that can run again if it is too small."""


class Bounds(NamedTuple):
    """These are the requests that the pool's cards and a user's quotas allow one job."""

    largest: GpuRequest
    largest_bytes: int
    generous: GpuRequest
    generous_bytes: int
    """This is the least that the generous request gives, on whichever card."""


class BoundsKey(NamedTuple):
    """This is all that a job's `Bounds` depend on, besides the pool."""

    user: str
    needs: ResourceRequest
    preemptible: bool


@dataclass(slots=True)
class NextShare:
    """This says which of a job's queued tasks its present request is for."""

    usual_bytes: float
    """A task that needs more than this is a large one, and gets a request of its own."""
    large_task: int | None
    reason: str
    fresh_below: float = math.inf
    """Of the tasks that have never run, it is for those with a lower index."""
    wait: str | None = None
    """This says why the first of those may not start yet, if that is so."""


@dataclass(slots=True)
class SweepRuns:
    """These are the latest runs of one sweep, by index. Unlike a program's, they include all steady tasks."""

    factors: tuple[Factor, ...]
    runs: dict[int, Run]
    steady: set[int] = field(default_factory=set)
    """The indices of those tasks whose present attempts have reached a steady peak."""
    deciding: tuple[Factor, ...] | None = None
    """The factors that explain their sizes, or `None` if that has yet to be worked out."""


class Programs:
    """The stored records of programs, and what follows from them, which is worked out anew at a start."""

    def __init__(self, records: Iterable[Program] = ()) -> None:
        self.records = {program_key(record.user, record.name): record for record in records}
        self.estimates: dict[str, Estimate | None] = {}
        self.bounds: dict[BoundsKey, Bounds | None] = {}
        self.jobs: dict[str, set[int]] = {}
        """By program, the unfinished jobs that have `--gpu auto`."""
        self.due: set[int] = set()
        """The jobs whose request is to be looked at before the next pass."""
        self.sweeps: set[int] = set()
        """Those of the jobs whose tasks may be sized by their parameters."""
        self.steady_since: dict[int, tuple[int, float]] = {}
        """By ticket, its peak when that last rose by much, and when."""

    def add_job(self, key: str, job: int) -> None:
        self.jobs.setdefault(key, set()).add(job)
        self.due.add(job)

    def remove_job(self, key: str, job: int) -> None:
        self.due.discard(job)
        self.sweeps.discard(job)
        self.jobs.get(key, set()).discard(job)
        if not self.jobs.get(key):
            self.jobs.pop(key, None)
            self.estimates.pop(key, None)
        if not self.jobs:
            self.bounds.clear()
