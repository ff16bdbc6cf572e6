"""The waiting jobs, grouped so that a pass costs the same however many wait.

One user's jobs with equal requests and similar time limits form a class, ordered by priority and then by
age. When the first of a class cannot start, no other is tried. Classes that differ only in amounts form a
family. When none of the smallest jobs of a family would fit, a pass skips the rest of that family.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from operator import le
from typing import Any, NamedTuple

from msgspec.structs import replace
from sortedcontainers import SortedList

from hirsel.model.jobs.spec import JobSpec, ResourceRequest
from hirsel.model.limits import MAX_PRIORITY
from hirsel.model.records import Job

Position = tuple[int, int, float, int]
"""A job's sort key within its class. It ends with the job's id."""

MOST_YIELD = 7 * 24 * 3600.0
"""For how long a job with a long time limit, or none, lets shorter ones go first."""
_STEP = 1.25
_LARGEST_FRONT = 64


class JobClass(NamedTuple):
    """A scheduling class. If its first job cannot start, no later one is tried."""

    user: str
    needs: ResourceRequest
    preemptible: bool
    length: int | None
    """Time limits within a quarter of each other are alike. A short job may pass where a long one may not."""


def pool_priority(spec: JobSpec) -> int:
    """Return the job's priority against other users' jobs. A reservation's GPU jobs are above all."""
    priority = min(spec.priority, 0) if spec.modest else spec.priority
    return priority + 3 * MAX_PRIORITY if spec.needs.reservation and spec.needs.gpu else priority


def position_of(job: Job) -> Position:
    return -pool_priority(job.spec), -job.spec.priority, due_at(job), job.id


def due_at(job: Job) -> float:
    """Return when the job would end had it started at once.

    Going first saves a short job more than it costs a long one.
    """
    length = _length_of(job.spec)
    return job.submitted_at + (MOST_YIELD if length is None else min(_STEP**length, MOST_YIELD))


def _length_of(spec: JobSpec) -> int | None:
    return None if spec.time_limit is None else math.ceil(math.log(spec.time_limit + spec.grace, _STEP))


def class_of(job: Job) -> JobClass:
    return JobClass(job.user, job.spec.needs, job.spec.preemptible, _length_of(job.spec))


def family_of(job_class: JobClass) -> JobClass:
    """Return the key of a class's family, which is the class with the least amounts that there can be."""
    return JobClass(job_class.user, _resized(job_class.needs, 1, 0, 0), job_class.preemptible, None)


class Amounts(NamedTuple):
    """The numbers in which the jobs of a family differ."""

    share: int
    """Bytes or millionths of a card, whichever the family asks by."""
    millicpus: int
    memory_bytes: int
    seconds: float
    """The time limit with the grace time."""
    limit: float
    grace: float


class _Entry(NamedTuple):
    position: Position
    job_class: JobClass
    amounts: Amounts


def _entry_of(job: Job) -> _Entry:
    spec, gpu = job.spec, job.spec.needs.gpu
    share = (gpu.memory_bytes or gpu.millionths or 0) if gpu else 0
    limit = spec.time_limit or math.inf
    amounts = Amounts(
        share, spec.needs.millicpus, spec.needs.memory_bytes, limit + spec.grace, limit, spec.grace
    )
    return _Entry(position_of(job), class_of(job), amounts)


class Family:
    """The first jobs of those classes of one user that differ only in their `Amounts`."""

    def __init__(self, needs: ResourceRequest) -> None:
        self.needs = needs
        self.firsts: list[Position] = []
        self.requests: Counter[ResourceRequest] = Counter()
        self._amounts: dict[int | None, list[list[Any]]] = {}
        """For each length of time limit, a sorted list of each amount."""
        self._combinations: list[Amounts] = []
        """The amounts of each first job, in order."""

    def add(self, first: _Entry) -> None:
        insort(self.firsts, first.position)
        insort(self._combinations, first.amounts)
        self.requests[first.job_class.needs] += 1
        columns = self._amounts.setdefault(first.job_class.length, [[] for _ in first.amounts])
        for column, amount in zip(columns, first.amounts, strict=True):
            insort(column, amount)

    def remove(self, first: _Entry) -> None:
        del self.firsts[bisect_left(self.firsts, first.position)]
        del self._combinations[bisect_left(self._combinations, first.amounts)]
        self.requests[first.job_class.needs] -= 1
        if not self.requests[first.job_class.needs]:
            del self.requests[first.job_class.needs]
        for column, amount in zip(self._amounts[first.job_class.length], first.amounts, strict=True):
            del column[bisect_left(column, amount)]

    def first_after(self, position: Position | None) -> Position | None:
        at = bisect_right(self.firsts, position) if position else 0
        return self.firsts[at] if at < len(self.firsts) else None

    def least(self) -> list[Amounts]:
        """Return the least of each amount, for each length of time limit."""
        return [Amounts(*(each[0] for each in columns)) for columns in self._amounts.values() if columns[0]]

    def pareto_front(self) -> list[Amounts] | None:
        """Return the amounts that no other job undercuts in every respect, or `None` if they are many."""
        front: list[Amounts] = []
        for each in self._combinations:
            if not any(all(map(le, other, each)) for other in front):
                front.append(each)
                if len(front) > _LARGEST_FRONT:
                    return None
        return front

    def most(self) -> Amounts:
        """Return the most of each amount."""
        lasts = ([each[-1] for each in columns] for columns in self._amounts.values() if columns[0])
        return Amounts(*map(max, zip(*lasts, strict=True)))

    def request_below(self, amounts: Iterable[Amounts]) -> ResourceRequest:
        """Return the family's request with the least of each of these amounts."""
        share, millicpus, memory_bytes, *_ = map(min, zip(*amounts, strict=True))
        return _resized(self.needs, share, millicpus, memory_bytes)


@lru_cache(maxsize=4096)
def _resized(needs: ResourceRequest, share: int, millicpus: int, memory_bytes: int) -> ResourceRequest:
    if gpu := needs.gpu:
        gpu = replace(gpu, memory_bytes=gpu.memory_bytes and share, millionths=gpu.millionths and share)
    return replace(needs, gpu=gpu, millicpus=millicpus, memory_bytes=memory_bytes)


class Queue:
    """The jobs that have tasks to place and are not held, and wait for no other job and no time."""

    def __init__(self) -> None:
        self._classes: dict[JobClass, SortedList[Position]] = {}
        self._entries: dict[int, _Entry] = {}
        self.families: dict[JobClass, Family] = {}
        self.running: set[int] = set()
        """The arrays that already have grants. A pass never skips them, since they may be due a prefill."""

    def __contains__(self, job: int) -> bool:
        return job in self._entries

    def put(self, job: Job, running: bool) -> None:
        if self._entries.get(job.id) != (entry := _entry_of(job)):
            self.discard(job.id)
            self._entries[job.id] = entry
            before = self._first_of(entry.job_class)
            if before is None:
                self._classes[entry.job_class] = SortedList()
            self._classes[entry.job_class].add(entry.position)
            self._update_family(entry.job_class, before)
        (self.running.add if running else self.running.discard)(job.id)

    def discard(self, job: int) -> None:
        if entry := self._entries.get(job):
            before = self._first_of(entry.job_class)
            self._classes[entry.job_class].remove(entry.position)
            if not self._classes[entry.job_class]:
                del self._classes[entry.job_class]
            del self._entries[job]
            self.running.discard(job)
            self._update_family(entry.job_class, before)

    def is_first(self, job: int) -> bool:
        """Return whether the job is queued, and is the first of its class."""
        entry = self._entries.get(job)
        return entry is not None and self._first_of(entry.job_class) is entry

    def first_like(self, job: Job) -> int | None:
        """Return the first job of this job's class."""
        first = self._first_of(class_of(job))
        return first.position[-1] if first else None

    def _first_of(self, job_class: JobClass) -> _Entry | None:
        positions = self._classes.get(job_class)
        return self._entries[positions[0][-1]] if positions else None

    def _update_family(self, job_class: JobClass, before: _Entry | None) -> None:
        if (first := self._first_of(job_class)) is before:
            return
        key = family_of(job_class)
        family = self.families[key] = self.families.get(key) or Family(key.needs)
        if before:
            family.remove(before)
        if first:
            family.add(first)
        elif not family.firsts:
            del self.families[key]

    def after(self, job: Job) -> int | None:
        """Return the next job in this job's class, whether or not this one is still queued."""
        job_class = self._classes.get(class_of(job))
        at = job_class.bisect_right(position_of(job)) if job_class else 0
        return job_class[at][-1] if job_class and at < len(job_class) else None
