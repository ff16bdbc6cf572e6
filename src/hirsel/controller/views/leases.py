"""These views show offerings, external leases and guests."""

from __future__ import annotations

from collections.abc import Iterator

from hirsel.controller.views.jobs import View, slice_view
from hirsel.guests.definitions import hostdev_xml
from hirsel.model.external_leases import ExternalLease
from hirsel.model.gpus.cards import Card
from hirsel.model.guests import Guest
from hirsel.model.jobs.spec import MILLION, GpuRequest
from hirsel.model.records import DeviceAssignment
from hirsel.model.text import quoted
from hirsel.scheduling.leases.guest_conflicts import dead_in, sharers, strays_of
from hirsel.scheduling.policy.offerings import catalogue, counts, free_capacities
from hirsel.scheduling.resources.capacity import is_model
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.pool_state import PoolView

_VGPU_DETAILS = ("heads", "frame_rate_limit", "max_resolution", "max_instances")


def offering_views(state: PoolView, by_node: bool = True) -> list[View]:
    nodes, capacities = sorted(state.members(), key=lambda node: node.name), free_capacities(state)
    views: list[View] = []
    alike: dict[object, tuple[Card, set[str]]] = {}
    for node in nodes:
        for card in node.record.cards:
            alike.setdefault(_make_of(card), (card, set()))[1].add(node.id)
    for name, gpu in catalogue(state).items():
        total, each = counts(state, gpu, capacities)
        sized = [
            (ids, card, size) for card, ids in alike.values() if (size := _size_on(card, gpu)) is not None
        ]
        having, named = set().union(*(ids for ids, _, _ in sized)), state.offerings.get(name)
        kind = next((card.vgpu_type(gpu.vgpu) for _, card, _ in sized), None)
        sizes = [gpu.memory_bytes] if gpu.memory_bytes else [size for _, _, size in sized if size]
        views.append(
            {
                "name": name,
                "kind": gpu.kind,
                "memory_bytes": min(sizes, default=None),
                "most_memory_bytes": max(sizes, default=None),
                "used": total.used,
                "max": total.max,
                "gives": gpu.describe(),
                "count": gpu.cards,
                "fraction": gpu.millionths and gpu.millionths / MILLION,
                "profile": gpu.profile,
                "vgpu": kind
                and {"type": kind.id, "name": kind.name} | {k: getattr(kind, k) for k in _VGPU_DETAILS},
                "for_guests": gpu.for_guests,
                "gpu_model": list(gpu.models),
                "cap": named and named.cap,
                "source": "found" if named is None else "config" if named.configured else "command",
                "simulated": any(card.simulated for _, card, _ in sized),
            }
        )
        if by_node:
            listed = (node for node in nodes if node.id in having or each[node.id].max)
            views[-1]["nodes"] = [{"name": node.name} | each[node.id]._asdict() for node in listed]
    return views


def _make_of(card: Card) -> object:
    """Return a key that is equal for cards that give slices of the same sizes."""
    made = frozenset((each.profile, each.memory_bytes) for each in card.instances)
    modes = card.mig_mode, card.for_guests, card.simulated
    return card.model, card.memory_bytes, modes, card.mig_profiles, card.vgpu_types, made


def _size_on(card: Card, gpu: GpuRequest) -> int | None:
    """Return the bytes of one slice on this card, 0 if unknown, or `None` if the card cannot give it."""
    if not is_model(card.model, gpu.models):
        return None
    if gpu.for_guests:
        kind = card.vgpu_type(gpu.vgpu)
        whole = card.memory_bytes if gpu.passthrough and card.for_guests == "whole" else None
        return kind.memory_bytes or 0 if kind else whole
    if card.undivided:
        size = gpu.bytes_on(card.memory_bytes)
        return None if gpu.only_mig or size > card.memory_bytes else size
    sizes = [(each.profile, each.memory_bytes) for each in card.instances]
    sizes += [(each.name, each.memory_bytes) for each in card.mig_profiles]
    fitting = (size for name, size in sizes if name == gpu.profile or size >= (gpu.memory_bytes or size + 1))
    return None if card.for_guests else min(fitting, default=None)


def lease_view(state: PoolView, external: ExternalLease) -> View:
    node = state.nodes[external.node]
    away = f"node {node.name} is {node.state}" if node.keeper is None else None
    return {
        "id": external.name,
        "state": "releasing" if external.state == "returning" else external.state,
        "problem": away or external.problem or external.refusal,
        "offering": external.offering,
        "count": len(external.places),
        "kind": external.kind,
        "holder": external.holder,
        "guest_uuid": external.guest,
        "token": external.token,
        "node": node.name,
        "made_at": external.made_at,
        "gpus": [_device(lease, node) for lease in external.leases],
        "hostdev": "\n".join(filter(None, map(hostdev_xml, external.leases))) or None,
    }


def _device(lease: DeviceAssignment, node: NodeLedger) -> View:
    address = lease.address if lease.bus == "pci" else None
    return slice_view(lease, node) | {
        "start": lease.start,
        "pci_address": address,
        "hostdev": hostdev_xml(lease),
    }


def guest_views(state: PoolView) -> list[View]:
    """Return the guests that have, or are meant to have, any of the pool's devices."""
    views = []
    for node in sorted(state.members(), key=lambda node: node.name):
        unlisted = {x.guest: Guest(uuid=x.guest, name=x.holder) for x in node.loans.values() if x.guest}
        guests = unlisted | {guest.uuid: guest for guest in node.guests}
        for guest in sorted(guests.values(), key=lambda guest: guest.name):
            seen = (
                guest is not unlisted.get(guest.uuid) and node.keeper is not None and not node.guest_problem
            )
            if devices := list(_devices_of(node, guest, seen)):
                names = {"name": guest.name, "uuid": guest.uuid, "node": node.name}
                views.append(names | {"running": guest.running if seen else None, "gpus": devices})
    return views


def _devices_of(node: NodeLedger, guest: Guest, seen: bool) -> Iterator[View]:
    listed = set()
    strays = {lease.device: external for lease, external in strays_of(node, guest)}
    for external in node.loans.values():
        for lease in external.leases:
            if external.guest != guest.uuid and not guest.holds(lease.device):
                continue
            listed.add(lease.device)
            if stray := strays.get(lease.device):
                problem = f"it belongs to {stray.who}; `hirsel vm detach` takes it out of this guest"
            elif seen and external.state == "held" and external.guest and lease.device not in guest.defined:
                problem = "it is no longer in the guest's definition; attach it again, or detach it"
            else:
                problem = external.problem or ("" if external.guest else _shared(node, guest, lease.device))
            yield _row(guest, lease.device, external.offering, None if stray else external.name, problem)
    for card in node.record.cards:
        theirs = {vgpu.device: vgpu.type for vgpu in card.vgpus}
        theirs |= {card.pci_address: "passthrough"} if card.for_guests == "whole" and card.pci_address else {}
        for device, offering in theirs.items():
            if guest.holds(device) and device not in listed:
                yield _row(guest, device, offering, None, _shared(node, guest, device))
    for lease in dead_in(node, guest):
        yield _row(guest, lease.uuid, None, None, "there is no such vGPU; `hirsel vm detach` takes it out")


def _shared(node: NodeLedger, guest: Guest, device: str) -> str:
    others = ", ".join(quoted(other.name) for other in sharers(node, guest, device))
    return others and f"it is also in the definition of {others}"


def _row(guest: Guest, device: str, offering: str | None, lease: str | None, problem: str) -> View:
    return {
        "device": device,
        "offering": offering,
        "lease": lease,
        "needs_restart": guest.running and (device in guest.defined) != (device in guest.live),
        "problem": problem or None,
    }
