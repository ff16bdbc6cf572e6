"""These functions give a guest its devices, and take them back."""

from __future__ import annotations

from dataclasses import replace

from hirsel.controller.api.lease_flows import look, made, next_id, release
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.controller.views.leases import lease_view
from hirsel.model.errors import Conflict, HirselError
from hirsel.model.external_leases import ExternalLease
from hirsel.model.guests import Guest
from hirsel.model.text import quoted
from hirsel.scheduling.leases.acquire import lease_request
from hirsel.scheduling.leases.guest_conflicts import (
    given_by_hand,
    obstacles,
    replaced_in,
    shared_in,
    unusable_in,
)
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state import events

_SPLIT_REVISION = 1
"""From this revision on, a node knows that it made a vGPU that is split off from a lease."""


async def attach(
    controller: Controller, event: events.LeaseRequested, node: NodeLedger, guest: Guest
) -> View:
    """Give the guest the offering as often as asked, and leave it a definition that can start."""
    if not guest.persistent:
        raise Conflict(f"guest {quoted(guest.name)} is transient, so it has no definition to add to")
    _, gpu = lease_request(controller.pool.state, event.offering, for_guest=True)
    if found := list(obstacles(node, guest, gpu, event.uuid)):
        raise Conflict("\n".join([f"guest {quoted(guest.name)} might not start, so nothing changed", *found]))
    event.node, event.guest, event.holder = node.id, guest.uuid, guest.name
    by_hand = [] if event.uuid else given_by_hand(node, guest, gpu)
    event.times -= len(by_hand) // gpu.cards
    leases, changed = await _lease(controller, event, guest)
    now = next((each for each in node.guests if each.uuid == guest.uuid), guest)
    if unusable := replaced_in(node, now, gpu):
        try:
            await look(controller, node, (guest.uuid, unusable))
        except (HirselError, TimeoutError) as error:
            raise HirselError(
                f"guest {quoted(guest.name)} has {event.offering}, but cannot start while it also has "
                f"{', '.join(each.device for each in unusable)}: {str(error) or 'its node did not answer'}\n"
                "Repeat this command to take that out."
            ) from None
    devices = [*by_hand, *(each.device for lease in leases for each in lease.leases)]
    return {
        "guest": guest.name,
        "node": node.name,
        "changed": changed or bool(unusable),
        "needs_restart": now.running and any(device not in now.live for device in devices),
        "leases": [lease_view(controller.pool.state, lease) for lease in leases],
        "unleased": by_hand,
        "unplugged": [each.device for each in unusable],
    }


async def _lease(
    controller: Controller, event: events.LeaseRequested, guest: Guest
) -> tuple[list[ExternalLease], bool]:
    """Mend and top up the guest's leases of the offering. Return them, and whether anything changed."""
    leases = [
        lease
        for lease in controller.pool.state.loans.values()
        if (lease.node, lease.guest, lease.offering) == (event.node, guest.uuid, event.offering)
        and lease.state != "returning"
        and (event.uuid is None or any(each.uuid == event.uuid for each in lease.leases))
    ]
    lost = [x for x in leases if x.state == "held" and any(y.device not in guest.defined for y in x.leases)]
    for lease in lost:
        controller.apply_and_commit(events.Remade(lease.id))
    more = event.times - sum(len(lease.places) for lease in leases)
    wanted: list[ExternalLease | events.LeaseRequested] = [replace(event, times=more)] if more > 0 else []
    return [await made(controller, each) for each in (*wanted, *leases)], bool(lost or wanted)


async def detach(
    controller: Controller, node: NodeLedger, guest: Guest, offering: str | None, uuid: str | None
) -> View:
    """Take out all of a guest's devices, or those of one offering, or one vGPU."""
    leases = [lease for lease in node.loans.values() if lease.guest == guest.uuid]
    if offering and all(lease.offering != offering.lower() for lease in leases):
        offering, _ = lease_request(controller.pool.state, offering, for_guest=True)
    leases = [lease for lease in leases if lease.offering == (offering or lease.offering).lower()]
    unleased = [] if offering else unusable_in(node, guest)
    if uuid:
        having = [lease for lease in leases if any(each.uuid == uuid for each in lease.leases)]
        leases = [_alone(controller, node, lease, uuid) for lease in having]
        unleased = [each for each in (*unleased, *shared_in(node, guest)) if each.uuid == uuid]
    if unleased:
        await look(controller, node, (guest.uuid, unleased))
    return {
        "guest": guest.name,
        "node": node.name,
        "leases": await release(controller, leases),
        "unplugged": [each.device for each in unleased],
    }


def _alone(controller: Controller, node: NodeLedger, lease: ExternalLease, uuid: str) -> ExternalLease:
    """Return a lease that has only this vGPU, which is split from the given one if that has more."""
    if len(lease.leases) == 1 or lease.state == "returning":
        return lease
    if lease.state == "making":
        raise Conflict(
            f"lease {lease.name} is still being made; try again once `hirsel leases` shows it held"
        )
    if node.record.info.revision < _SPLIT_REVISION:
        raise Conflict(
            f"node {node.name} runs an earlier release of Hirsel, which cannot take one vGPU out of lease "
            f"{lease.name}; upgrade it, which ends no job, or give up all with `hirsel release {lease.name}`"
        )
    controller.apply_and_commit(events.LeaseSplit(lease.id, uuid, id := next_id(controller)))
    return controller.pool.state.loans[id]
