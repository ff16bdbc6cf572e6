"""This module chooses the slices of a new external lease, or says why there are none."""

from __future__ import annotations

from msgspec.structs import replace

from hirsel.model.errors import BadRequest, Conflict, Unavailable
from hirsel.model.external_leases import ExternalLease
from hirsel.model.jobs.options import parse_gpu
from hirsel.model.jobs.spec import PASSTHROUGH_OFFERING, WHOLE_CARD_OFFERING, GpuRequest, ResourceRequest
from hirsel.model.limits import MAX_LOANS
from hirsel.model.records import DeviceAssignment, Placement
from hirsel.model.text import first_of, quoted
from hirsel.scheduling.leases.slot_kinds import of_one_kind
from hirsel.scheduling.leases.transitions import order_leases, save_lease
from hirsel.scheduling.placement.fit import place
from hirsel.scheduling.policy import offerings
from hirsel.scheduling.policy.pending_reasons import card_troubles
from hirsel.scheduling.resources.capacity import Capacity
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.resources.partitions import GuestPartitioner
from hirsel.scheduling.state import events
from hirsel.scheduling.state.pool_state import PoolState

_MOST_NAMED = 12


def lease_request(state: PoolState, asked: str, for_guest: bool) -> tuple[str, GpuRequest]:
    """Return the offering's name as the pool spells it, and what it gives. A size or fraction will do too."""
    name = asked.strip().lower()
    if for_guest and name == WHOLE_CARD_OFFERING:
        name = PASSTHROUGH_OFFERING
    gpu = parse_gpu(name) if name[:1].isdigit() and name not in offerings.catalogue(state) else None
    if gpu is None or gpu.profile:
        gpu = offerings.offering_named(state, name)
        name = gpu.offering or gpu.vgpu or name
    if for_guest and not gpu.for_guests:
        raise BadRequest(
            f"{name} is {gpu.describe()}, which a guest cannot use; "
            f"it needs a vGPU type, or {PASSTHROUGH_OFFERING} for a card that is bound to vfio-pci"
        )
    return name, gpu


def on_lease_requested(state: PoolState, event: events.LeaseRequested) -> None:
    name, gpu = lease_request(state, event.offering, event.guest is not None)
    if state.closing:
        raise Unavailable("the pool is going down")
    if event.node is not None and (obstacle := state.nodes[event.node].obstacle):
        raise Unavailable(f"node {state.nodes[event.node].name} {obstacle}")
    capacities = [each for each in offerings.free_capacities(state) if event.node in (None, each.info.id)]
    capacities = [capacity for capacity in capacities if len(state.nodes[capacity.info.id].loans) < MAX_LOANS]
    only = None
    if event.kind == "kubernetes" and gpu.memory_bytes and not gpu.only_mig:
        capacities, only = of_one_kind(state, event, gpu, capacities)
    left = offerings.free_under_cap(state, gpu)
    places = None
    if left is None or left >= event.times:
        large_enough = [capacity for capacity in capacities if capacity.count(gpu) >= event.times]
        needs = ResourceRequest(gpu=gpu, millicpus=0, ranks=event.times, nodes=1, share_cards=True)
        places = _with_uuid(state, event, needs, capacities) if event.uuid else place(needs, large_enough)
    if not places:
        kind = f"; {event.holder} holds only {only}, since a pod cannot use both kinds" if only else ""
        raise Conflict(_why_full(state, name, gpu, event, capacities) + kind)
    external = ExternalLease(
        id=event.id,
        node=places[0].node,
        offering=name,
        places=tuple(_named(one, event) for one in places),
        kind=event.kind,
        holder=event.holder,
        made_at=state.now,
        guest=event.guest,
        token=event.token,
    )
    save_lease(state, external)
    order_leases(state, state.nodes[external.node])


def _named(one: Placement, event: events.LeaseRequested) -> Placement:
    leases = (x if x.uuid else replace(x, uuid=event.uuid or event.new_uuid()) for x in one.leases)
    return replace(one, leases=tuple(leases))


def _with_uuid(
    state: PoolState, event: events.LeaseRequested, needs: ResourceRequest, capacities: list[Capacity]
) -> list[Placement] | None:
    """Place the lease on the vGPU with the caller's UUID, if the caller may have it, or else on a new one."""
    gpu, uuid = needs.gpu, event.uuid
    assert gpu is not None
    if gpu.vgpu is None or gpu.cards * event.times > 1:
        raise BadRequest(f"a UUID names one vGPU, and {event.offering} would give {gpu.describe()}")
    for node in state.members():
        if existing := _existing(node, event, gpu):
            free = any(capacity.info.id == node.id for capacity in capacities)
            return [Placement(node.id, 0, 0, (existing,), gpu.offering)] if free else None
    new = (
        (capacity, each) for capacity in capacities for each in capacity.usable(needs, gpu) if not each.uuid
    )
    if (best := min(new, key=lambda pair: pair[1].order, default=None)) is None:
        return None
    lease = best[1].lease(gpu)
    if lease.bus != "mdev":
        raise BadRequest(f"a vGPU of {gpu.vgpu} is a PCI function, and cannot be given the UUID {uuid}")
    return [Placement(best[0].info.id, 0, 0, (lease,), gpu.offering)]


def _existing(node: NodeLedger, event: events.LeaseRequested, gpu: GpuRequest) -> DeviceAssignment | None:
    """Raise if the UUID is someone else's on this node."""
    uuid = event.uuid or ""
    for external in node.loans.values():
        if any(lease.uuid == uuid for lease in external.leases):
            raise Conflict(f"the UUID {uuid} is taken by {external.who}")
    guests = [guest for guest in node.guests if guest.holds(uuid)]
    # A cloud manager may write the UUID into its guest's definition before it asks for the lease.
    if others := [g for g in guests if g.uuid != event.guest and (event.guest or g.name != event.holder)]:
        raise Conflict(f"the UUID {uuid} is taken by guest {quoted(others[0].name)} on {node.name}")
    for account in node.accounts():
        for vgpu in account.card.vgpus:
            if vgpu.device == uuid:
                other_type = vgpu.type != (
                    kind.id if (kind := account.card.vgpu_type(gpu.vgpu)) else gpu.vgpu
                )
                if other_type or not (vgpu.spare or guests) or event.node not in (None, node.id):
                    raise Conflict(f"the UUID {uuid} is taken by a vGPU of {vgpu.type} on {node.name}")
                return GuestPartitioner(account.card, (), frozenset()).lease_of(vgpu)
    return None


def _why_full(
    state: PoolState, name: str, gpu: GpuRequest, event: events.LeaseRequested, capacities: list[Capacity]
) -> str:
    nodes = [node for node in state.members() if event.node in (None, node.id)]
    total, by_node = offerings.counts(state, gpu, capacities)
    capped = (left := offerings.free_under_cap(state, gpu)) is not None and left < event.times
    used, most = total if event.node is None or capped else by_node[event.node]
    where = "" if event.node is None or capped else f" on {nodes[0].name}"
    state_of_it = (
        "has no room" if not most else "is full" if used == most else f"has too little room for {event.times}"
    )
    parts = [
        f"{name} {state_of_it}{where}: {used} / {most}"
        + ", which is its cap" * (capped and state.cap_left(gpu) == 0)
    ]
    under_cap = (holder for node in state.members() for holder in offerings.holders(node, gpu))
    if held := offerings.holders_in_words(under_cap if capped else _on_its_cards(nodes, gpu), _MOST_NAMED):
        parts.append(held)
    if gpu.offering in state.plan.capped:
        parts.append("a job waits for its cap")
    if kept := [str(each.job) for each in state.plan.holds if not gpu.for_guests]:
        parts.append(f"room is kept for job {' and job '.join(kept)}")
    ids = {node.id for node in nodes if not gpu.for_guests}
    if booked := dict.fromkeys(x.reservation.name for x in state.calendar.booked if x.card.node in ids):
        parts.append(
            f"a lease has no end, so it cannot have the cards of reservation {first_of([*booked], 5)}"
        )
    parts += [f"node {node.name} {node.obstacle}" for node in nodes if node.obstacle]
    full = [node for node in nodes if len(node.loans) >= MAX_LOANS]
    parts += [f"node {node.name} has {MAX_LOANS:,} leases, the limit" for node in full]
    return "; ".join(parts + card_troubles(ResourceRequest(gpu=gpu), nodes)[:3])


def _on_its_cards(nodes: list[NodeLedger], gpu: GpuRequest) -> list[str]:
    """List the holders of anything that competes with the request, such as a vGPU of another size."""
    who = []
    for node in nodes:
        if gpu.for_guests:
            cards = [card for card in node.record.cards if card.vgpu_type(gpu.vgpu)]
            rivals = [GpuRequest(vgpu=kind.id) for card in cards for kind in card.vgpu_types]
            for rival in rivals if gpu.vgpu else [GpuRequest(passthrough=True)]:
                note = f" ({rival.vgpu})" * (rival.vgpu != gpu.vgpu)
                who += [holder + note for holder in offerings.holders(node, rival)]
        else:
            for each in node.allocations():
                if any(device.bus is None for device in each.devices_on(node.id)):
                    who.append(offerings.holder_name(each))
    return who
