"""A guest's definition may name devices that are leased to someone else, as when the guest is a clone."""

from __future__ import annotations

from collections.abc import Iterator

from hirsel.model.external_leases import ExternalLease
from hirsel.model.guests import Guest
from hirsel.model.records import DeviceAssignment
from hirsel.scheduling.resources.ledger import NodeLedger


def strays_of(node: NodeLedger, guest: Guest) -> Iterator[tuple[DeviceAssignment, ExternalLease]]:
    """Yield the guest's devices that are leased to another guest.

    A cloud manager's lease names no guest, so whichever guest has it is taken to be the right one.
    """
    for external in node.loans.values() if guest.defined else ():
        if external.guest not in (None, guest.uuid):
            yield from ((lease, external) for lease in external.leases if lease.device in guest.defined)


def dead_in(node: NodeLedger, guest: Guest) -> list[DeviceAssignment]:
    """Return the guest's vGPUs that are unleased and do not exist, as when a clone's original is gone."""
    known = {vgpu.device for card in node.record.cards for vgpu in card.vgpus}
    known |= {lease.device for external in node.loans.values() for lease in external.leases}
    sure = all(card.healthy for card in node.record.cards)
    return [
        DeviceAssignment(x, "", "vgpu", 0, bus="mdev")
        for x in guest.defined
        if sure and ":" not in x and x not in known
    ]


def sharers(node: NodeLedger, guest: Guest, device: str) -> list[Guest]:
    return [other for other in node.guests if other.uuid != guest.uuid and device in other.defined]
