"""Devices in a guest's definition that are lent to someone else, as happens when a guest is cloned."""

from __future__ import annotations

from collections.abc import Iterator

from hirsel.model.external_leases import ExternalLease
from hirsel.model.guests import Guest
from hirsel.model.records import DeviceAssignment
from hirsel.scheduling.resources.ledger import NodeLedger


def strays_of(node: NodeLedger, guest: Guest) -> Iterator[tuple[DeviceAssignment, ExternalLease]]:
    """A cloud manager's lease names no guest, so whichever guest has it is taken to be the right one."""
    for loan in node.loans.values() if guest.defined else ():
        if loan.guest not in (None, guest.uuid):
            yield from ((lease, loan) for lease in loan.leases if lease.device in guest.defined)


def dead_in(node: NodeLedger, guest: Guest) -> list[DeviceAssignment]:
    """vGPUs in its definition that are not leased and do not exist, as when a clone's original is gone."""
    known = {vgpu.device for card in node.record.cards for vgpu in card.vgpus}
    known |= {lease.device for loan in node.loans.values() for lease in loan.leases}
    sure = all(card.healthy for card in node.record.cards)
    return [
        DeviceAssignment(x, "", "vgpu", 0, bus="mdev")
        for x in guest.defined
        if sure and ":" not in x and x not in known
    ]


def sharers(node: NodeLedger, guest: Guest, device: str) -> list[Guest]:
    return [other for other in node.guests if other.uuid != guest.uuid and device in other.defined]
