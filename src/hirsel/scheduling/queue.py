"""The waiting jobs, in lines.

One user's jobs with equal needs and like time limits stand in one line, by priority and then by age. When its
first cannot start, none of them is tried, so a pass over the queue costs the same however many wait.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

from sortedcontainers import SortedList

from hirsel.model.records import Job
from hirsel.model.spec import JobSpec, Needs

Spot = tuple[int, int, int]
"""A job's place in its line. It ends with the job's id."""


class Line(NamedTuple):
    user: str
    needs: Needs
    preemptible: bool
    length: int | None
    """Time limits within a quarter of each other are alike. A short job may pass where a long one may not."""


def pool_priority(spec: JobSpec) -> int:
    """Its priority against other users' jobs."""
    return min(spec.priority, 0) if spec.modest else spec.priority


def spot_of(job: Job) -> Spot:
    return -pool_priority(job.spec), -job.spec.priority, job.id


def line_of(job: Job) -> Line:
    spec = job.spec
    length = None if spec.time_limit is None else math.ceil(math.log(spec.time_limit + spec.grace, 1.25))
    return Line(job.user, spec.needs, spec.preemptible, length)


class Queue:
    def __init__(self) -> None:
        self._lines: dict[Line, SortedList[Spot]] = {}
        self._entries: dict[int, tuple[Line, Spot]] = {}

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

    def firsts_by_needs(self) -> list[list[int]]:
        """The firsts of the lines that differ only in their time limits, each set in turn."""
        alike: defaultdict[tuple[str, Needs, bool], list[Spot]] = defaultdict(list)
        for line, spots in self._lines.items():
            alike[line[:3]].append(spots[0])
        return [[spot[-1] for spot in sorted(spots)] for spots in alike.values()]

    def after(self, job: Job) -> int | None:
        """The next in its line, whether or not it still stands there itself."""
        line = self._lines.get(line_of(job))
        at = line.bisect_right(spot_of(job)) if line else 0
        return line[at][-1] if line and at < len(line) else None
