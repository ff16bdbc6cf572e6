"""Preemption chooses the cheapest preemptible jobs whose eviction would let a more urgent one start."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.records import Job, Placement, StopRequest
from hirsel.scheduling.placement.fit import place
from hirsel.scheduling.policy.forecast import capacity_without, ends_on
from hirsel.scheduling.policy.priority import PreemptionClass, evictable, outranks
from hirsel.scheduling.resources.allocation import Allocation, JobAllocation
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.resources.restriction import Restriction
from hirsel.scheduling.state.backfill_hold import kept_on
from hirsel.scheduling.state.orders import order_stop
from hirsel.scheduling.state.pool_state import PoolState

_RESTART_SECONDS = 60.0
"""A restart is taken to cost this much, over and above the work that is lost."""
_MOST_NODES_TRIED = 16


class Victim(NamedTuple):
    """A grant that may be evicted, and what that would cost."""

    grant: JobAllocation
    cost: float


class Eviction(NamedTuple):
    """The victims to stop, the placements that this frees, and all the grants that must leave them first."""

    victims: list[Victim]
    places: list[Placement]
    leaving: set[int]

    @property
    def cost(self) -> tuple[float, int]:
        return sum(victim.cost for victim in self.victims), len(self.victims)


def victims_for(state: PoolState, job: Job, preemption_class: PreemptionClass) -> dict[int, Victim]:
    return {
        grant.id: Victim(grant, _cost(state, grant, theirs))
        for theirs, grant in evictable(state)
        if outranks(job, preemption_class, grant.holder, theirs)
    }


def _cost(state: PoolState, grant: JobAllocation, preemption_class: PreemptionClass) -> float:
    """Return the card-seconds lost. A job in a checkpointer's loop saves when stopped, so it loses none."""
    attempts = [state.tickets[ticket].attempt for ticket in grant.tickets]
    unsaved = (each for each in attempts if not (each.progress and each.progress.step is not None))
    lost = sum(state.now - (each.started_at or state.now) for each in unsaved)
    return (lost + _RESTART_SECONDS) * grant.load.weight * (1e-6 if preemption_class.beyond_quota else 1)


def plan(
    state: PoolState,
    needs: ResourceRequest,
    victims: dict[int, Victim],
    ahead: Sequence[JobAllocation],
    restriction: Restriction,
) -> Eviction | None:
    """Return the cheapest eviction. Jobs that are already stopping cost nothing, so it may have no victim."""
    needs, nodes = replace(needs, most_ranks=None), state.candidates(needs)
    going = {n.id: {grant for grant, end in ends_on(state, n).items() if end <= state.now} for n in nodes}
    grants = {n.id: set(n.holdings) for n in nodes}

    def places_without(chosen: set[int], among: Sequence[NodeLedger]) -> list[Placement] | None:
        gone = ((node, frozenset(going[node.id] | (chosen & grants[node.id]))) for node in among)
        capacities = [capacity_without(node, each, kept_on(node, ahead)) for node, each in gone]
        return place(needs, restriction.of_all(capacities))

    def minimal(among: Sequence[NodeLedger], order: Callable[[Victim], float]) -> Eviction | None:
        """Take every victim, and then spare each that can be spared, the most costly first."""
        chosen = {grant for node in among for grant in grants[node.id] - going[node.id] if grant in victims}
        if (places := places_without(chosen, among)) is None:
            return None
        for victim in sorted(map(victims.__getitem__, sorted(chosen, reverse=True)), key=order, reverse=True):
            if fewer := places_without(chosen - {victim.grant.id}, among):
                chosen.remove(victim.grant.id)
                places = fewer
        leaving = chosen.union(*(going[one.node] for one in places))
        return Eviction([victims[grant] for grant in sorted(chosen)], places, leaving)

    def plans() -> Iterator[Eviction | None]:
        def cheapest(node: NodeLedger) -> float:
            return 0 if going[node.id] else min(victims[x].cost for x in grants[node.id] if x in victims)

        helpful = sorted(
            (n for n in nodes if going[n.id] or not grants[n.id].isdisjoint(victims)), key=cheapest
        )
        alone = [] if needs.each_node else [[n] for n in helpful if places_without(set(victims), [n])]
        for among in alone[:_MOST_NODES_TRIED] or [nodes]:
            yield minimal(among, lambda victim: victim.cost)
            yield minimal(among, lambda victim: victim.cost / max(victim.grant.load.weight, 1e-9))
            yield minimal(among, lambda victim: -victim.grant.load.weight)

    if places := places_without(set(), nodes):
        return Eviction([], places, set().union(*(going[one.node] for one in places)))
    if places_without(set(victims), nodes) is None:
        return None
    return min(filter(None, plans()), key=lambda eviction: eviction.cost, default=None)


def carry_out(state: PoolState, job: Job, eviction: Eviction) -> JobAllocation:
    """Stop the victims, and return the job's hold. They are requeued, and spend no retries."""
    reason = f"it was preempted by job {job.id}"
    for victim in eviction.victims:
        halt = StopRequest("fault", reason, victim.grant.holder.spec.grace, planned=True)
        for ticket in sorted(victim.grant.tickets):
            order_stop(state, state.tickets[ticket], halt)
    hold = Allocation(state.last_ticket, job, "reserved", eviction.places, job.spec.needs, state.now)
    hold.leaving, hold.evicted = eviction.leaving, True
    return hold
