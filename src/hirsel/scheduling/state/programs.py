"""This module holds the scheduler's memory for `--gpu auto`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from hirsel.model.jobs.spec import GpuRequest, ResourceRequest
from hirsel.model.programs import Program, program_key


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
        self.steady_since: dict[int, tuple[int, float]] = {}
        """By ticket, its peak when that last rose by much, and when."""

    def add_job(self, key: str, job: int) -> None:
        self.jobs.setdefault(key, set()).add(job)
        self.due.add(job)

    def remove_job(self, key: str, job: int) -> None:
        self.due.discard(job)
        self.jobs.get(key, set()).discard(job)
        if not self.jobs.get(key):
            self.jobs.pop(key, None)
            self.estimates.pop(key, None)
        if not self.jobs:
            self.bounds.clear()
