"""In the fill experiment, jobs come one at a time and never leave, and one that fits nowhere is dropped."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count

from hirsel.model.errors import BadRequest
from hirsel.model.jobs.spec import JobSpec
from hirsel.scheduling.state import events
from hirsel.simulation.cluster import Cluster, Placement
from hirsel.simulation.trace import MAX_JOBS, TraceJob, TraceNode


def arrivals(jobs: Sequence[TraceJob], cards: int, percent: float, seed: int) -> list[TraceJob]:
    """Shuffle the jobs, then draw more at random, until demand would pass `percent` of the cards."""
    if not any(job.milligpus for job in jobs):
        raise BadRequest("none of the jobs asks for a GPU, so they cannot fill the pool")
    generator, left = random.Random(seed), cards * 10 * percent
    chosen: list[TraceJob] = []
    for job in chain(generator.sample(jobs, len(jobs)), (generator.choice(jobs) for _ in count())):
        if (left := left - job.milligpus) < 0:
            break
        if len(chosen) == MAX_JOBS:
            raise BadRequest(f"filling the pool takes more than the limit of {MAX_JOBS:,} jobs; lower --fill")
        chosen.append(job)
    return chosen


def fill(nodes: Sequence[TraceNode], jobs: Iterable[TraceJob]) -> Iterator[Placement]:
    cluster = Cluster(nodes)
    packer = cluster.pool.state.packer
    for number, job in enumerate(jobs, start=1):
        # The pool would queue a job that does not fit, and give it a backfill hold.
        if packer.place(job.needs, {}) is None:
            packer.learn(job.needs, 1)
            yield Placement(job)
        else:
            spec = JobSpec(name=job.name, needs=job.needs)
            [start] = cluster.tell(events.Submitted(number, job.user, spec), 0.0)
            yield cluster.placement(job, start)


def allocation_percent(placements: Iterable[Placement], cards: int) -> float:
    return sum(each.job.milligpus for each in placements if each.node) / (cards * 10)


def fill_curve(placements: Iterable[Placement], cards: int) -> list[tuple[float, float]]:
    """Return GPU asked for and GPU allocated, as percentages, at about each point of the former."""
    curve, asked, allocated = {0: (0.0, 0.0)}, 0.0, 0.0
    for each in placements:
        part = each.job.milligpus / (cards * 10)
        asked, allocated = asked + part, allocated + part * bool(each.node)
        curve[int(asked) + 1] = asked, allocated
    return list(curve.values())
