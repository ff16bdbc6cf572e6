"""Holds a job's places while their MIG instances are made.

No attempt exists until then, so the store and the keepers only ever hear of instances that are there. The
places stay held until every node has answered, whatever becomes of the job: until then, nobody knows which
idle instances have made way.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from hirsel.model.messages import Prepare
from hirsel.model.records import DeviceAssignment, Placement, card_of
from hirsel.scheduling.dispatch.pool_deadline import too_late
from hirsel.scheduling.resources.ledger import Holding, NodeLedger
from hirsel.scheduling.state.fair_share import load_of
from hirsel.scheduling.state.pool_state import OpenJob, PoolState, Preparation


def bound(node: NodeLedger, lease: DeviceAssignment) -> DeviceAssignment | None:
    """The lease with the UUID that its instance has now, or `None` if that is not there."""
    if lease.start is None:
        return lease
    card = card_of(lease, node.record.cards)
    instance = card.instance_at(lease.profile, lease.start) if card else None
    return replace(lease, uuid=instance.uuid) if instance else None


def prepare(state: PoolState, entry: OpenJob, places: Sequence[Placement]) -> bool:
    """Order the instances that these places lack, and say whether there were any."""
    lacking: dict[str, list[DeviceAssignment]] = {}
    for place in places:
        for lease in place.leases:
            if lease.start is not None and bound(state.nodes[place.node], lease) != lease:
                lacking.setdefault(place.node, []).append(lease)
    if not lacking:
        return False
    job, load, non_preemptible = entry.job, load_of(state.nodes, places), not entry.job.spec.preemptible
    state.last_preparation = number = state.last_preparation + 1
    state.preparations[number] = Preparation(
        number, job.id, job.spec.needs, places, set(lacking), job.user, load, non_preemptible
    )
    state.user(job.user).take(load, non_preemptible, state.now)
    entry.preparing += 1
    for rank, place in enumerate(places):
        state.nodes[place.node].preparing[number, rank] = Holding(job.id, place)
        state.nodes[place.node].invalidate()
    for node, leases in lacking.items():
        state.order(node, Prepare(number, leases))
    return True


def on_answered(state: PoolState, node: NodeLedger, numbers: Collection[int]) -> None:
    for number in numbers:
        if preparation := state.preparations.get(number):
            preparation.waiting.discard(node.id)
            state.needs_pass = True


def take_prepared(state: PoolState) -> Iterator[tuple[OpenJob, list[Placement]]]:
    """Free the places of each preparation that is over, and yield those that its job can start on."""
    for preparation in [each for each in state.preparations.values() if not each.waiting]:
        del state.preparations[preparation.id]
        state.user(preparation.user).take(preparation.load, preparation.non_preemptible, state.now, -1)
        for rank, place in enumerate(preparation.places):
            del state.nodes[place.node].preparing[preparation.id, rank]
            state.nodes[place.node].invalidate()
        if (entry := state.jobs.get(preparation.job)) is None:
            continue
        entry.preparing = sum(other.job == preparation.job for other in state.preparations.values())
        places = [_as_made(state.nodes[place.node], place) for place in preparation.places]
        if all(places) and _is_still_wanted(state, entry, preparation):
            yield entry, list(filter(None, places))


def _as_made(node: NodeLedger, place: Placement) -> Placement | None:
    sound = node.sound_slices()
    leases = tuple(made for lease in place.leases if (made := bound(node, lease)) and made.uuid in sound)
    return None if node.obstacle or len(leases) < len(place.leases) else replace(place, leases=leases)


def _is_still_wanted(state: PoolState, entry: OpenJob, preparation: Preparation) -> bool:
    spec = entry.job.spec
    if state.closing or state.term.paused or too_late(state, spec):
        return False
    return entry.job.id in state.queue and spec.needs == preparation.needs and not entry.throttled
