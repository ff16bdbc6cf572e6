"""The waiting jobs, in lines.

One user's jobs with equal needs and like time limits stand in one line, by priority and then by age. When its
first cannot start, none of them is tried, so a pass over the queue costs the same however many wait.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

from sortedcontainers import SortedList

from hirsel.model.jobs.spec import JobSpec, ResourceRequest
from hirsel.model.records import Job

Spot = tuple[int, int, float, int]
"""A job's place in its line. It ends with the job's id."""

MOST_YIELD = 7 * 24 * 3600.0
"""For how long a job with a long time limit, or none, lets shorter ones go first."""
_STEP = 1.25


class JobClass(NamedTuple):
    user: str
    needs: ResourceRequest
    preemptible: bool
    length: int | None
    """Time limits within a quarter of each other are alike. A short job may pass where a long one may not."""


def pool_priority(spec: JobSpec) -> int:
    """Its priority against other users' jobs."""
    return min(spec.priority, 0) if spec.modest else spec.priority


def spot_of(job: Job) -> Spot:
    return -pool_priority(job.spec), -job.spec.priority, due_at(job), job.id


def due_at(job: Job) -> float:
    """Its end, had it started at once. Going first saves a short job more than it costs a long one."""
    length = _length_of(job.spec)
    return job.submitted_at + (MOST_YIELD if length is None else min(_STEP**length, MOST_YIELD))


def _length_of(spec: JobSpec) -> int | None:
    return None if spec.time_limit is None else math.ceil(math.log(spec.time_limit + spec.grace, _STEP))


def line_of(job: Job) -> JobClass:
    return JobClass(job.user, job.spec.needs, job.spec.preemptible, _length_of(job.spec))


class Queue:
    def __init__(self) -> None:
        self._lines: dict[JobClass, SortedList[Spot]] = {}
        self._entries: dict[int, tuple[JobClass, Spot]] = {}

    def __contains__(self, job: int) -> bool:
        return job in self._entries

    def put(self, job: Job) -> None:
        entry = line_of(job), spot_of(job)
        if self._entries.get(job.id) != entry:
            self.discard(job.id)
            self._entries[job.id] = entry
            if entry[0] not in self._lines:
                self._lines[entry[0]] = SortedList()
            self._lines[entry[0]].add(entry[1])

    def discard(self, job: int) -> None:
        if entry := self._entries.pop(job, None):
            line = self._lines[entry[0]]
            line.remove(entry[1])
            if not line:
                del self._lines[entry[0]]

    def firsts(self) -> list[int]:
        return [line[0][-1] for line in self._lines.values()]

    def firsts_by_needs(self, apart: int | None) -> list[list[int]]:
        """The firsts of lines that differ only in time limit, each set in turn, and `apart` by itself."""
        alike: defaultdict[object, list[Spot]] = defaultdict(list)
        for line, spots in self._lines.items():
            first = spots[0]
            alike[first if first[-1] == apart else line[:3]].append(first)
        return [[spot[-1] for spot in sorted(spots)] for spots in alike.values()]

    def after(self, job: Job) -> int | None:
        """The next in its line, whether or not it still stands there itself."""
        line = self._lines.get(line_of(job))
        at = line.bisect_right(spot_of(job)) if line else 0
        return line[at][-1] if line and at < len(line) else None
