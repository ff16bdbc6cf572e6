"""The order of waiting jobs: by priority, and then by age.

Jobs with equal needs stand in one line. When its first cannot start, none of them can, so a pass
over the queue costs the same however many wait.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator

from sortedcontainers import SortedList

from hirsel.model.records import Job
from hirsel.model.spec import Needs
from hirsel.scheduling.ledger import Turn


def turn_of(job: Job) -> Turn:
    return -job.spec.priority, job.id


class Queue:
    def __init__(self) -> None:
        self._lines: dict[Needs, SortedList[Turn]] = {}
        self._entries: dict[int, tuple[Needs, Turn]] = {}

    def __contains__(self, job: int) -> bool:
        return job in self._entries

    def put(self, job: Job) -> None:
        entry = job.spec.needs, turn_of(job)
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
        """The first job of each line, in order."""
        return [turn[1] for turn in sorted(line[0] for line in self._lines.values())]

    def in_turn(self, stuck: set[Needs]) -> Iterator[int]:
        """The jobs in order. The caller may discard the one in hand, or add its needs to `stuck`."""
        heads = [(line[0], needs) for needs, line in self._lines.items()]
        heapq.heapify(heads)
        while heads:
            turn, needs = heapq.heappop(heads)
            yield turn[1]
            if needs not in stuck and (line := self._lines.get(needs)):
                at = line.bisect_right(turn)
                if at < len(line):
                    heapq.heappush(heads, (line[at], needs))
