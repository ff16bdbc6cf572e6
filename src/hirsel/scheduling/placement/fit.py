"""This module chooses the nodes for a job's ranks: all of them or none, on as few nodes as possible."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from operator import attrgetter

from msgspec.structs import replace

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.records import Placement
from hirsel.scheduling.resources.capacity import Capacity

_load_of = attrgetter("load")


def place(needs: ResourceRequest, capacities: Sequence[Capacity]) -> list[Placement] | None:
    """Return a placement for each rank, in rank order, or `None` if the job does not fit."""
    if needs.each_node:
        each = [_on_any_device(needs, [capacity]) for capacity in capacities]
        return [places[0] for places in each if places] if each and all(each) else None
    return _on_any_device(needs, capacities)


@lru_cache(maxsize=4096)
def without_gpu(needs: ResourceRequest) -> ResourceRequest:
    return replace(needs, gpu=None, gpu_optional=False)


@lru_cache(maxsize=4096)
def only_gpu(needs: ResourceRequest) -> ResourceRequest:
    return replace(needs, millicpus=0, memory_bytes=0)


def _on_any_device(needs: ResourceRequest, capacities: Sequence[Capacity]) -> list[Placement] | None:
    # Ranks that talk to each other must agree on their backend, so they fall back together.
    places = _widest(needs, capacities)
    if places is None and needs.gpu and needs.gpu_optional:
        return _widest(without_gpu(needs), capacities)
    return places


def _widest(needs: ResourceRequest, capacities: Sequence[Capacity]) -> list[Placement] | None:
    if needs.most_ranks is None:
        return _spread(needs, capacities)

    def with_ranks(count: int) -> list[Placement] | None:
        return _spread(replace(needs, ranks=count, most_ranks=None), capacities)

    counts = range(needs.ranks, needs.most_ranks + 1)
    fitting = bisect_left(counts, True, key=lambda count: with_ranks(count) is None)
    return with_ranks(counts[fitting - 1]) if fitting else None


def _spread(needs: ResourceRequest, capacities: Sequence[Capacity]) -> list[Placement] | None:
    if needs.nodes in (None, 1):
        if alone := _tightest_for_all(needs, capacities):
            return alone.places(needs, needs.ranks)
        if needs.ranks == 1 or needs.nodes == 1:  # it cannot be spread over several nodes
            return None
    fitting = [(most, capacity) for capacity in capacities if (most := capacity.ranks_that_fit(needs))]
    if len(fitting) > 1:
        fitting.sort(key=lambda each: each[1].tightness(needs))
    if (counts := _counts(needs, [most for most, _ in fitting])) is None:
        return None
    places = []
    for ranks in counts:
        if (at := next((at for at, (most, _) in enumerate(fitting) if most >= ranks), None)) is None:
            return None
        places += fitting.pop(at)[1].places(needs, ranks)
    return places


def _tightest_for_all(needs: ResourceRequest, capacities: Sequence[Capacity]) -> Capacity | None:
    """Return the tightest node that holds every rank. Load counts first, so busier nodes go unexamined."""
    for _, alike in groupby(sorted(capacities, key=_load_of), key=_load_of):
        if fitting := [each for each in alike if each.ranks_that_fit(needs) == needs.ranks]:
            return min(fitting, key=lambda each: each.tightness(needs)) if fitting[1:] else fitting[0]
    return None


def _counts(needs: ResourceRequest, fitting: list[int]) -> list[int] | None:
    """Return how many ranks go on each node, largest first, given how many fit on each."""
    if needs.nodes:
        return _even(needs.ranks, needs.nodes)
    counts: list[int] = []
    left = needs.ranks
    for most in sorted(fitting, reverse=True):
        counts.append(min(most, left))
        left -= counts[-1]
        if not left:
            # Some frameworks insist on the same number of ranks on every node.
            even = _even(needs.ranks, len(counts))
            return even if most >= even[0] else counts
    return None


def _even(ranks: int, nodes: int) -> list[int]:
    each, extra = divmod(ranks, nodes)
    return [each + 1] * extra + [each] * (nodes - extra)
