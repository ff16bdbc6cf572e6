"""In the timed replay, jobs come when the trace says, wait in the pool's queue, run and leave."""

from __future__ import annotations

import heapq
import math
import statistics
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from hirsel.model.errors import BadRequest
from hirsel.model.jobs.spec import JobSpec
from hirsel.model.messages import Ended, Started
from hirsel.model.records import Exit
from hirsel.scheduling.state import events
from hirsel.simulation.cluster import Cluster, Placement
from hirsel.simulation.trace import TraceJob, TraceNode


class Run(NamedTuple):
    placement: Placement
    started_at: float | None = None
    """The time is `None` if no node could ever hold the job."""


class Waits(NamedTuple):
    mean: float
    median: float
    longest: float


def replay(nodes: Sequence[TraceNode], jobs: Sequence[TraceJob], limit_factor: float) -> Iterator[Run]:
    """Yield jobs as they start or are refused. A limit is `limit_factor` times the duration; 0 is none."""
    cluster = Cluster(nodes)
    numbered = dict(enumerate(sorted(jobs, key=attrgetter("arrives_at")), start=1))
    coming = deque(numbered)
    ends: list[tuple[float, int, str]] = []
    while coming or ends:
        if ends and ends[0][0] <= (numbered[coming[0]].arrives_at if coming else math.inf):
            now, ticket, node = heapq.heappop(ends)
            starts = cluster.tell(events.Reported(node, [Ended(ticket, 0, Exit(at=now, code=0))]), now)
        else:
            job = numbered[number := coming.popleft()]
            now, limit = job.arrives_at, max(1.0, job.seconds * limit_factor) if limit_factor else None
            spec = JobSpec(name=job.name, needs=job.needs, time_limit=limit, grace=0.0)
            try:
                starts = cluster.tell(events.Submitted(number, job.user, spec), now)
            except BadRequest:
                yield Run(Placement(job))
                continue
        for start in starts:  # it grows as the reports of these starts bring on others
            job, ticket, node = numbered[start.job], start.tasks[0].ticket, start.places[0].node
            heapq.heappush(ends, (now + job.seconds, ticket, node))
            starts += cluster.tell(events.Reported(node, [Started(ticket, 0, 1, now)]), now)
            yield Run(cluster.placement(job, start), now)


def waits(runs: Sequence[Run]) -> Waits:
    each = [at - placement.job.arrives_at for placement, at in runs if at is not None]
    if not each:
        raise BadRequest("none of the jobs fits on any of the nodes")
    return Waits(statistics.fmean(each), statistics.median(each), max(each))


def timeline(runs: Sequence[Run], cards: int) -> list[tuple[float, float, int]]:
    """Return, for each change, the time, the percentage of GPU allocated, and how many jobs wait."""
    held: Counter[float] = Counter()
    queued: Counter[float] = Counter()
    for (job, _, _), at in runs:
        if at is not None:
            queued[job.arrives_at] += 1
            queued[at] -= 1
            held[at] += job.milligpus
            held[at + job.seconds] -= job.milligpus
    points, milligpus, waiting = [], 0, 0
    for at in sorted(held.keys() | queued.keys()):
        milligpus, waiting = milligpus + held[at], waiting + queued[at]
        points.append((at, milligpus / (cards * 10), waiting))
    return points


def mean_allocation(points: Sequence[tuple[float, float, int]]) -> float:
    span = points[-1][0] - points[0][0]
    area = sum((after[0] - at) * percent for (at, percent, _), after in pairwise(points))
    return area / span if span else 0.0
