"""Backfill works out where a waiting job will start, and when if time limits tell."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from hirsel.model.jobs.spec import GpuRequest, ResourceRequest
from hirsel.model.records import Job, Placement
from hirsel.scheduling.placement.candidates import Candidates
from hirsel.scheduling.placement.fit import only_gpu, place
from hirsel.scheduling.policy.forecast import capacity_without, ends_on
from hirsel.scheduling.resources.allocation import Allocation, JobAllocation
from hirsel.scheduling.resources.capacity import Capacity
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.resources.memo import memoized
from hirsel.scheduling.resources.restriction import Restriction
from hirsel.scheduling.state.backfill_hold import kept_on, limited_capacities, still_fits
from hirsel.scheduling.state.calendar import length_of
from hirsel.scheduling.state.pool_state import PoolState


def timed(
    state: PoolState, job: Job, nodes: Sequence[NodeLedger], ahead: list[JobAllocation], evictable: set[int]
) -> JobAllocation | None:
    """Return a hold for the earliest time at which time limits guarantee capacity, if there is one."""
    needs = replace(job.spec.needs, most_ranks=None)
    ends = {node.id: ends_on(state, node) for node in nodes}
    times = sorted(set().union(*(each.values() for each in ends.values())) - {math.inf})
    if past := bisect_right(times, state.now):
        times[:past] = [state.now]

    def gone(node: str, at: float) -> frozenset[int]:
        return frozenset(grant for grant, end in ends[node].items() if end <= at or grant in evictable)

    def useful_from(node: NodeLedger) -> float:
        """Return a time before which the node surely holds no rank."""
        if needs.each_node or needs.gpu_optional or (evictable and not evictable.isdisjoint(node.holdings)):
            return -math.inf
        if capacity_without(node, frozenset()).ranks_that_fit(needs):
            return -math.inf
        return min(ends[node.id].values(), default=math.inf)

    useful = [useful_from(node) for node in nodes]

    def places_at(at: float) -> list[Placement] | None:
        some = (node for node, since in zip(nodes, useful, strict=True) if since <= at)
        capacities = [capacity_without(n, gone(n.id, at), kept_on(n, ahead)) for n in some]
        return place(needs, restriction.of_all(capacities))

    start, length = state.now, length_of(job.spec)
    while True:  # a later start may run into a further closure, which in turn may make the start later
        restriction = state.calendar.restriction(length, start)
        if not (times := times[_first_where(times, lambda at: places_at(at) is not None) :]):
            return None
        start, places = times[0], places_at(times[0]) or []
        if state.calendar.allows(job.spec, places, start):
            break
    leaving = {grant for node in {one.node for one in places} for grant in gone(node, start)}
    return Allocation(state.last_ticket, job, "reserved", places, job.spec.needs, start, leaving=leaving)


def _first_where(times: list[float], fits: Callable[[float], bool]) -> int:
    """Bisect, but try early times first. Few jobs have ended by then, so there is less to forecast."""
    low, high = 0, 0
    while high < len(times) and not fits(times[high]):
        low, high = high + 1, max(high + 1, min(4 * high + 3, len(times) - 1))
    return bisect_left(times, True, low, min(high, len(times)), key=fits)


def untimed(
    state: PoolState, job: Job, nodes: Sequence[NodeLedger], ahead: list[JobAllocation]
) -> JobAllocation | None:
    """Return a hold with no start, or `None` if the job waits for something other than the pool's jobs."""
    needs, restriction = job.spec.needs, state.calendar.restriction(length_of(job.spec), state.now)
    drained = restriction.of_all([node.free_if_drained() for node in nodes])
    # A hold that moved from pass to pass would never empty, so the last pass's is kept where it fits.
    hold = next((r for r in state.plan.holds if (r.job, r.needs, r.start) == (job.id, needs, None)), None)
    moved = hold is not None and needs.each_node and len(hold.by_node) != len(nodes)
    if hold is None or moved or not still_fits(hold, drained):
        if (places := place(replace(needs, most_ranks=None), drained)) is None:
            return None
        hold = Allocation(state.last_ticket, job, "reserved", places, needs)
    hold.keeps_cpus = not _needs_cards(needs) or has_its_cards(state, needs, ahead, restriction)
    return hold


def has_its_cards(
    state: PoolState, needs: ResourceRequest, ahead: list[JobAllocation], restriction: Restriction
) -> bool:
    """Return whether the cards that a request needs are free, and not held for a job ahead of it."""
    return bool(state.packer.place(only_gpu(needs), limited_capacities(state.nodes, ahead, restriction)))


def has_rival(state: PoolState, ahead: list[JobAllocation], second: JobAllocation, among: Candidates) -> bool:
    """Return whether a job of the same kind already has a hold here. A second hold would idle the nodes."""
    firsts = _held_for(ahead, second.holder.spec.needs, among)
    return any(_could_use(state, first, second) for first in firsts)


def surely_has_rival(ahead: list[JobAllocation], needs: ResourceRequest, among: Candidates) -> bool:
    """Return true where `has_rival` is known to be true without working out a placement."""
    return _is_unsized(needs.gpu) and any(
        _is_unsized(first.gpu) and not first.models and not (first.gpu and first.gpu.models)
        for first in _held_for(ahead, needs, among)
    )


def all_have_rivals(ahead: list[JobAllocation], least: ResourceRequest, among: Candidates) -> bool:
    """Return whether `has_rival` is true of `least`, and of every request that asks for larger amounts."""
    firsts = list(_held_for(ahead, least, among))
    if least.gpu is None or any(first.gpu is None for first in firsts):
        return bool(firsts)
    return bool(firsts) and all(
        _usable(node, [least]) <= _usable(node, firsts) for node in among.one_of_each_make
    )


def _usable(node: NodeLedger, requests: list[ResourceRequest]) -> set[str]:
    return set().union(*(_cards_that_serve(node.total(), only_gpu(needs)) for needs in requests))


@memoized
def _cards_that_serve(total: Capacity, needs: ResourceRequest) -> set[str]:
    return {each.card.uuid for each in total.usable(needs, needs.gpu)} if needs.gpu else set()


def _held_for(
    ahead: list[JobAllocation], needs: ResourceRequest, among: Candidates
) -> Iterator[ResourceRequest]:
    """Yield the requests of the same kind that have a hold on any of these nodes."""
    for first in ahead:
        if first.needs and _kind(first.needs) == _kind(needs) and not among.ids.isdisjoint(first.by_node):
            yield first.needs


def _is_unsized(gpu: GpuRequest | None) -> bool:
    return gpu is None or (gpu.memory_bytes is None and gpu.profile is None)


def _could_use(state: PoolState, needs: ResourceRequest, other: JobAllocation) -> bool:
    """Return whether `needs` could use the other hold's cards.

    A job that waits for other cards, as of another model, must not leave a later one to starve.
    """
    theirs = other.holder.spec.needs
    if not needs.gpu or (needs.gpu, needs.models) == (theirs.gpu, theirs.models):
        return True
    for node, places in other.by_node.items():
        usable = _usable(state.nodes[node], [needs])
        if not places[0].leases or any(x.card_uuid in usable for one in places for x in one.leases):
            return True
    return False


def _kind(needs: ResourceRequest) -> tuple[bool, bool, int | None]:
    """Jobs that need several placements at once are a kind apart, or a long sweep would starve them."""
    several = needs.ranks > 1 or needs.each_node or (needs.gpu is not None and needs.gpu.cards > 1)
    return _needs_cards(needs), several, needs.reservation


def _needs_cards(needs: ResourceRequest) -> bool:
    return needs.gpu is not None and not needs.gpu_optional
