"""A guest's definition may name devices that are not its own, as when it is a clone or has been moved."""

from __future__ import annotations

from collections.abc import Iterator

from hirsel.model.external_leases import ExternalLease
from hirsel.model.gpus.cards import Card
from hirsel.model.guests import Guest
from hirsel.model.jobs.spec import GpuRequest
from hirsel.model.records import DeviceAssignment, card_of
from hirsel.model.text import quoted
from hirsel.scheduling.resources.capacity import is_model
from hirsel.scheduling.resources.ledger import NodeLedger


def strays_of(node: NodeLedger, guest: Guest) -> Iterator[tuple[DeviceAssignment, ExternalLease]]:
    """Yield the guest's devices that are leased to another guest.

    A cloud manager's lease names no guest, so whichever guest has it is taken to be the right one.
    """
    for external in node.loans.values() if guest.defined else ():
        if external.guest not in (None, guest.uuid):
            yield from ((lease, external) for lease in external.leases if lease.device in guest.defined)


def dead_in(node: NodeLedger, guest: Guest) -> list[DeviceAssignment]:
    """Return the guest's vGPUs that are unleased and do not exist, as when it came from another host."""
    if not all(card.healthy for card in node.record.cards):
        return []
    functions = {x for card in node.record.cards if card.for_guests != "mdev" for x in card.functions or ()}
    return [
        DeviceAssignment(x, "", "vgpu", 0, bus="pci" if x in functions else "mdev")
        for x in _unknown(node, guest)
        if x in functions or (":" not in x and (guest.absent is None or x in guest.absent))
    ]


def unusable_in(node: NodeLedger, guest: Guest) -> list[DeviceAssignment]:
    """Return the devices in the guest's definition that are other guests', or are dead."""
    return [*(each for each, _ in strays_of(node, guest)), *dead_in(node, guest)]


def replaced_in(node: NodeLedger, guest: Guest, gpu: GpuRequest) -> list[DeviceAssignment]:
    """Return the devices that may be taken out unasked, when the guest is given one of this kind.

    They are the vGPUs that surely do not exist and that nothing will make, and the devices of this same kind
    that the guest with the lease still has. Any other may be there on purpose, and work.
    """
    copied = [
        each
        for each, lease in strays_of(node, guest)
        if _is_of_kind(node, each, gpu)
        and any(owner.uuid == lease.guest and owner.holds(each.device) for owner in node.guests)
    ]
    dead = dead_in(node, guest) if guest.absent is not None else []
    return [*copied, *(each for each in dead if each.device not in guest.may_be_made)]


def _is_of_kind(node: NodeLedger, device: DeviceAssignment, gpu: GpuRequest) -> bool:
    if device.kind != "vgpu":
        return gpu.passthrough
    card = card_of(device, node.record.cards)
    return device.profile == (kind.id if card and (kind := card.vgpu_type(gpu.vgpu)) else gpu.vgpu)


def shared_in(node: NodeLedger, guest: Guest) -> list[DeviceAssignment]:
    """Return the pool's devices that another guest has too, where no lease says whose they are."""
    settled = {
        each.device
        for lease in node.loans.values()
        if lease.guest or lease.holder == guest.name
        for each in lease.leases
    }
    return [
        DeviceAssignment(x, "", "vgpu", 0, bus="pci" if ":" in x else "mdev")
        for card in node.record.cards
        for x in _devices_on(card)
        if x in guest.defined and x not in settled and sharers(node, guest, x)
    ]


def obstacles(node: NodeLedger, guest: Guest, gpu: GpuRequest, to_be_made: str | None) -> Iterator[str]:
    """Yield what may keep a guest from starting and only its administrator can settle, and how to mend it."""
    by_hand = f"take it out with `virsh edit {guest.uuid}`"

    def take_out(each: DeviceAssignment) -> str:
        detach = f"take it out with `hirsel vm detach {guest.uuid} --uuid {each.device}`"
        return detach if each.bus == "mdev" else by_hand

    for each in shared_in(node, guest):
        other = quoted(sharers(node, guest, each.device)[0].name)
        yield f"{each.device} is also in guest {other}, and only one can run with it; {take_out(each)}"
    settled = {to_be_made, *(each.device for each in replaced_in(node, guest, gpu))}
    for each, lease in strays_of(node, guest):
        if each.device not in settled:
            release = f"end that lease with `hirsel release {lease.name}`"
            yield f"{each.device} is leased to {lease.who}; {release}, or {take_out(each)}"
    dead = dead_in(node, guest)
    for each in (each for each in dead if each.device not in settled):
        if guest.absent is None:
            yield (
                f"node {node.name} runs an earlier release of Hirsel, which cannot say whether the vGPU "
                f"{each.device} would work; upgrade it, which ends no job, or {take_out(each)}"
            )
        else:
            yield (
                f"there is no vGPU {each.device} now, though mdevctl or a hook of libvirt's may make it; "
                f"make it first, or {take_out(each)}"
            )
    settled |= {each.device for each in dead}
    for device in _unknown(node, guest):
        if device in (guest.absent or ()) and device not in settled:
            yield f"{node.name} has no device {device}; bring it back, or {by_hand}"


def given_by_hand(node: NodeLedger, guest: Guest, gpu: GpuRequest) -> list[str]:
    """Return the guest's devices of this kind that Hirsel has leased to no guest."""
    leased = {each.device for lease in node.loans.values() if lease.guest for each in lease.leases}
    found = []
    for card in (card for card in node.record.cards if is_model(card.model, gpu.models)):
        if gpu.passthrough and card.for_guests == "whole":
            found += _devices_on(card)
        elif gpu.vgpu:
            wanted = kind.id if (kind := card.vgpu_type(gpu.vgpu)) else gpu.vgpu
            found += [vgpu.device for vgpu in card.vgpus if vgpu.type == wanted]
    return [device for device in found if device in guest.defined and device not in leased]


def redefined_as(node: NodeLedger, lease: ExternalLease) -> Guest | None:
    """Return the lease's guest if it has come back under a new UUID, with the same name and devices."""
    if lease.state != "held" or not lease.guest or any(each.uuid == lease.guest for each in node.guests):
        return None
    named = (guest for guest in node.guests if guest.name == lease.holder)
    return next((guest for guest in named if all(x.device in guest.defined for x in lease.leases)), None)


def _unknown(node: NodeLedger, guest: Guest) -> list[str]:
    known = {device for card in node.record.cards for device in _devices_on(card)}
    known |= {lease.device for external in node.loans.values() for lease in external.leases}
    return [device for device in guest.defined if device not in known]


def _devices_on(card: Card) -> list[str]:
    whole = [card.pci_address] if card.for_guests == "whole" and card.pci_address else []
    return [*whole, *(vgpu.device for vgpu in card.vgpus)]


def sharers(node: NodeLedger, guest: Guest, device: str) -> list[Guest]:
    return [other for other in node.guests if other.uuid != guest.uuid and device in other.defined]
