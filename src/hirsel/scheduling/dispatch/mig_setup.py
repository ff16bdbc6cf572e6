"""A `preparing` allocation holds a job's placements while their MIG instances are made.

No attempt exists until then, so the store and the keepers only ever hear of instances that are there. The
allocation stays until every node has answered, whatever becomes of the job: until then, nobody knows which
idle instances have made way.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from hirsel.model.messages import Prepare
from hirsel.model.records import DeviceAssignment, Placement, card_of
from hirsel.scheduling.dispatch.launch import start
from hirsel.scheduling.dispatch.pool_deadline import too_late, why_closed
from hirsel.scheduling.resources.allocation import Allocation, JobAllocation
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.pool_state import OpenJob, PoolState


def bound(node: NodeLedger, lease: DeviceAssignment) -> DeviceAssignment | None:
    """Return the assignment with the UUID that its instance has now, or `None` if that does not exist."""
    if lease.start is None:
        return lease
    card = card_of(lease, node.record.cards)
    instance = card.instance_at(lease.profile, lease.start) if card else None
    return replace(lease, uuid=instance.uuid) if instance else None


def start_or_prepare(
    state: PoolState, entry: OpenJob, places: Sequence[Placement], backfilled: bool = False
) -> None:
    """Start the job's next task, or first order the MIG instances that its placements lack."""
    lacking: dict[str, list[DeviceAssignment]] = {}
    for place in places:
        for lease in place.leases:
            if lease.start is not None and bound(state.nodes[place.node], lease) != lease:
                lacking.setdefault(place.node, []).append(lease)
    if not lacking:
        start(state, entry, places, backfilled)
        return
    state.last_preparation = number = state.last_preparation + 1
    job = entry.job
    state.ledger.add(Allocation(number, job, "preparing", places, job.spec.needs, awaited=set(lacking)))
    entry.preparing += 1
    for node, leases in lacking.items():
        state.order(node, Prepare(number, leases))


def start_prepared(state: PoolState) -> None:
    """End each preparation that every node has answered, and start its job there if that is still right."""
    preparations = state.ledger.preparations.values()
    for preparation in [each for each in preparations if not each.awaited]:
        state.ledger.remove(preparation)
        if (entry := state.jobs.get(preparation.job)) is None:
            continue
        entry.preparing = sum(other.job == entry.job.id for other in preparations)
        places = [_as_made(state.nodes[place.node], place) for place in preparation.places]
        if all(places) and _is_still_wanted(state, entry, preparation):
            start(state, entry, list(filter(None, places)))


def _as_made(node: NodeLedger, place: Placement) -> Placement | None:
    sound = node.sound_slices()
    leases = tuple(made for lease in place.leases if (made := bound(node, lease)) and made.uuid in sound)
    return None if node.obstacle or len(leases) < len(place.leases) else replace(place, leases=leases)


def _is_still_wanted(state: PoolState, entry: OpenJob, preparation: JobAllocation) -> bool:
    spec = entry.job.spec
    if (
        why_closed(state)
        or too_late(state, spec)
        or not state.calendar.allows(spec, preparation.places, state.now)
    ):
        return False
    has_a_task = not entry.throttled and not entry.awaits_resizing
    return entry.job.id in state.queue and spec.needs == preparation.needs and has_a_task
