"""The policies that `packing.py` compares the scheduler with."""

import functools
import heapq
import math
from collections import Counter

from hirsel.model.jobs.spec import JobSpec, ResourceRequest
from hirsel.model.messages import Ended, Started
from hirsel.model.records import Exit, Placement
from hirsel.scheduling.resources.capacity import is_model
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state import events
from hirsel.simulation.cluster import Cluster
from hirsel.simulation.trace import TraceJob, TraceNode


def _ask(job: TraceJob) -> tuple[int, int, int, tuple[str, ...]]:
    """CPUs, cards, thousandths of each card, and models."""
    cards = job.needs.gpu.cards if job.needs.gpu else 0
    return job.needs.millicpus, cards, job.milligpus // max(1, cards), job.needs.models


class Fgd:
    """Fragmentation gradient descent, from Weng et al. It is told the whole trace's mix in advance."""

    def __init__(self, trace: list[TraceJob]) -> None:
        self._classes, covered = [], 0
        for ask, count in Counter(map(_ask, trace)).most_common():
            if covered < 0.95 * len(trace):
                self._classes.append((ask, count))
                covered += count
        self._covered = covered
        self._fragment = functools.cache(self._work_out_fragment)

    def allocation_percent(self, nodes: list[TraceNode], jobs: list[TraceJob]) -> float:
        free = [(node.millicpus, node.memory_bytes, (1000,) * node.cards) for node in nodes]
        for job in jobs:
            options = [
                (self._score(node.model, free[at], after), at, after)
                for at, node in enumerate(nodes)
                for after in self._afters(job, node.model, *free[at])
            ]
            if options:
                _, at, after = max(options, key=lambda option: option[0])  # the first wins a tie
                free[at] = after
        return 100 - sum(sum(cards) for _, _, cards in free) / sum(node.cards for node in nodes) / 10

    @staticmethod
    def _afters(job: TraceJob, model: str, millicpus: int, memory: int, cards: tuple[int, ...]):
        cpus, count, share, models = _ask(job)
        fitting = [at for at, free in enumerate(cards) if free >= share]
        if cpus > millicpus or job.needs.memory_bytes > memory or len(fitting) < count:
            return
        if not is_model(model, models):
            return
        for taken in ([at] for at in fitting) if count == 1 else [fitting[:count]]:
            left = tuple(free - share * (at in taken) for at, free in enumerate(cards))
            yield millicpus - cpus, memory - job.needs.memory_bytes, left

    def _score(self, model: str, before: tuple, after: tuple) -> int:
        old, new = (self._fragment(model, cpus, tuple(sorted(cards))) for cpus, _, cards in (before, after))
        return int(100 / (1 + math.exp((new - old) / 1000)))

    def _work_out_fragment(self, model: str, millicpus: int, cards: tuple[int, ...]) -> float:
        total = 0
        for (cpus, count, share, models), weight in self._classes:
            too_full = [free for free in cards if free < share]
            runs = 0 < count <= len(cards) - len(too_full) and cpus <= millicpus and is_model(model, models)
            total += weight * sum(too_full if runs else cards)
        return total / self._covered


def first_fit(nodes: list[NodeLedger], needs: ResourceRequest) -> list[Placement] | None:
    for node in nodes:
        if not node.obstacle and (capacity := node.free()).ranks_that_fit(needs):
            return capacity.places(needs, 1)
    return None


def first_come_waits(nodes: list[TraceNode], jobs: list[TraceJob]) -> list[float]:
    """No job passes another. Each is placed as the pool would place it, so only the order differs."""
    cluster, waits, now = Cluster(nodes), [], 0.0
    packer = cluster.pool.state.packer
    ends: list[tuple[float, int, str]] = []
    for number, job in enumerate(sorted(jobs, key=lambda job: job.arrives_at), start=1):
        if not packer.admits_ever(job.needs):
            continue
        now = max(now, job.arrives_at)
        while ends and (ends[0][0] <= now or not packer.place(job.needs, {})):
            at, ticket, node = heapq.heappop(ends)
            now = max(now, at)
            cluster.tell(events.Reported(node, [Ended(ticket, 0, Exit(at=at, code=0))]), now)
        [start] = cluster.tell(events.Submitted(number, "", JobSpec(name=job.name, needs=job.needs)), now)
        ticket, node = start.tasks[0].ticket, start.places[0].node
        cluster.tell(events.Reported(node, [Started(ticket, 0, 1, now)]), now)
        heapq.heappush(ends, (now + job.seconds, ticket, node))
        waits.append(now - job.arrives_at)
    return waits
