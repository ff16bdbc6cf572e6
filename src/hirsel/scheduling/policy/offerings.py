"""Offerings are implied by the cards or named by an administrator. This module lists and counts them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from hirsel.model.errors import BadRequest, Conflict, NotFound, did_you_mean
from hirsel.model.external_leases import ExternalLease
from hirsel.model.gpus.cards import Card
from hirsel.model.gpus.partitions import short_name
from hirsel.model.guests import Guest
from hirsel.model.jobs.options import check_sharing, with_isolation
from hirsel.model.jobs.spec import (
    PASSTHROUGH_OFFERING,
    WHOLE_CARD_OFFERING,
    GpuRequest,
    JobSpec,
    ResourceRequest,
)
from hirsel.model.limits import MAX_OFFERINGS
from hirsel.model.offerings import Offering
from hirsel.model.records import DeviceAssignment, Placement
from hirsel.model.text import printable, quoted
from hirsel.scheduling.placement.fit import without_gpu
from hirsel.scheduling.policy.admission import hidden_cards, why_not_cut
from hirsel.scheduling.resources.allocation import AnyAllocation
from hirsel.scheduling.resources.capacity import Capacity
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.resources.restriction import Restriction
from hirsel.scheduling.state import events
from hirsel.scheduling.state.backfill_hold import unreserved
from hirsel.scheduling.state.calendar import ENDLESS
from hirsel.scheduling.state.pool_state import PoolState, PoolView

_MOST_NAMED = 8


class Count(NamedTuple):
    used: int
    max: int


def catalogue(state: PoolView) -> dict[str, GpuRequest]:
    """Return every offering: whole cards, then MIG profiles and vGPU types by size, then the named ones."""
    found: dict[str, tuple[tuple[int, int], GpuRequest]] = {}
    for card in (card for node in state.members() for card in node.record.cards):
        if card.undivided:
            found[WHOLE_CARD_OFFERING] = (0, 0), GpuRequest()
        elif card.for_guests == "whole":
            found[PASSTHROUGH_OFFERING] = (0, 1), GpuRequest(passthrough=True)
        elif card.for_guests:
            found |= {t.id: ((2, t.memory_bytes or 0), GpuRequest(vgpu=t.id)) for t in card.vgpu_types}
        else:
            sizes = {each.profile: each.memory_bytes for each in card.instances}
            sizes |= {each.name: each.memory_bytes for each in card.mig_profiles}
            found |= {name: ((1, size), GpuRequest(profile=name)) for name, size in sizes.items()}
    implied = {name: found[name][1] for name in sorted(found, key=lambda name: (found[name][0], name))}
    return implied | {name: state.offerings[name].gpu for name in sorted(state.offerings)}


def offering_named(state: PoolView, name: str, advice: str = "") -> GpuRequest:
    import difflib

    name = name.strip().lower()
    if named := state.offerings.get(name):
        return named.gpu
    if name in (known := catalogue(state)):
        return known[name]
    types = {kind for node in state.members() for card in node.record.cards for kind in card.vgpu_types}
    if ids := sorted({kind.id for kind in types if kind.is_called(name)}):
        if len(ids) > 1:
            raise BadRequest(f"several vGPU types have the name {quoted(name)}; ask for {' or '.join(ids)}")
        return GpuRequest(vgpu=ids[0])
    spellings = {*known, *(short_name(kind.name) for kind in types if kind.name)}
    near = difflib.get_close_matches(short_name(name[:100]), spellings, n=4)
    hint = f"; did you mean {' or '.join(sorted(near))}?" if near else did_you_mean("", known)
    if any(card.mig_mode for node in state.members() for card in node.record.cards):
        advice = why_not_cut(name) or advice
    refusal = f"there is no offering {quoted(name)}{hint}{advice}"
    raise NotFound("\n".join(filter(None, [refusal, hidden_cards(state.members())])))


def with_offering(state: PoolState, spec: JobSpec) -> JobSpec:
    """Fill in what a job asks for by name. It keeps that, even if the offering is redefined."""
    asked = spec.needs.gpu
    if asked is None or asked.offering is None:
        return spec
    advice = "\nOr ask for cards (2), a fraction (0.5) or a size (10GB), and choose a model with --gpu-model."
    gpu = offering_named(state, asked.offering, advice)
    if gpu.for_guests:
        raise BadRequest(
            f"{asked.offering} is {gpu.describe()}, which only a guest can use\n"
            f"`hirsel vm attach GUEST --offering {asked.offering}` gives it to one."
        )
    if asked.cards > 1:  # only a batch job can ask so
        if (named := state.offerings.get(asked.offering)) and named.cap is not None:
            raise BadRequest(f"{asked.offering} has a cap, so a job can take only one of it on each node")
        gpu = replace(gpu, cards=gpu.cards * asked.cards)
    needs = replace(spec.needs, gpu=with_isolation(gpu, gpu.isolated or asked.isolated))
    check_sharing(needs)
    return replace(spec, needs=needs)


def within_cap(state: PoolState, needs: ResourceRequest) -> ResourceRequest | None:
    """Return the request as its offering's cap allows it, or `None` if the job must wait."""
    left = state.cap_left(needs.gpu)
    if left is None:
        return needs
    if left < (len(state.candidates(needs)) if needs.each_node else needs.ranks):
        return without_gpu(needs) if needs.gpu_optional else None
    return replace(needs, most_ranks=min(needs.most_ranks, left)) if needs.most_ranks else needs


def free_capacities(state: PoolView) -> list[Capacity]:
    """Return what a new request could have: what is free, less the holds of waiting jobs.

    A lease has no end, so it cannot have a card that is booked for any time. It does outlast maintenance.
    """
    booked = Restriction(state.calendar.restriction(ENDLESS, state.now).cards)
    nodes = [node for node in state.members() if not node.obstacle]
    return unreserved(state.nodes, state.plan.holds, nodes, booked)


def free_under_cap(state: PoolView, gpu: GpuRequest) -> int | None:
    return 0 if gpu.offering in state.plan.capped else state.cap_left(gpu)


def counts(state: PoolView, gpu: GpuRequest, capacities: list[Capacity]) -> tuple[Count, dict[str, Count]]:
    """Count an offering's holders for the whole pool, and for each node by its id."""
    free = {capacity.info.id: capacity.count(gpu) for capacity in capacities}
    left = free_under_cap(state, gpu)

    def count(used: int, more: int) -> Count:
        return Count(used, used + (more if left is None else min(more, left)))

    by_node = {n.id: count(sum(1 for _ in holders(n, gpu)), free.get(n.id, 0)) for n in state.members()}
    return count(sum(each.used for each in by_node.values()), sum(free.values())), by_node


def holders(node: NodeLedger, gpu: GpuRequest) -> Iterator[str]:
    """Yield each holder of the offering on this node, once for each time that they hold it."""
    for allocation in node.allocations():
        times = sum(_times(place, gpu) for place in allocation.by_node[node.id])
        yield from [holder_name(allocation)] * times
    if gpu.for_guests and not gpu.offering:
        yield from _outsiders(node, gpu)


def holder_name(allocation: AnyAllocation) -> str:
    holder = allocation.holder
    return holder.who if isinstance(holder, ExternalLease) else f"job {holder.id}"


def held_by(state: PoolView, *requests: GpuRequest) -> str | None:
    return holders_in_words(who for n in state.members() for gpu in requests for who in holders(n, gpu))


def holders_in_words(who: Iterable[str], most: int = _MOST_NAMED) -> str | None:
    names = list(dict.fromkeys(who))
    more = f", and {len(names) - most} more" if len(names) > most else ""
    return f"held by {', '.join(names[:most])}{more}" if names else None


def _times(place: Placement, gpu: GpuRequest) -> int:
    if gpu.offering:
        return int(place.offering == gpu.offering)
    return sum(_is_of(lease, gpu) for lease in place.leases)


def _is_of(lease: DeviceAssignment, gpu: GpuRequest) -> bool:
    if lease.kind == "whole":
        return gpu.whole and gpu.passthrough == (lease.bus is not None)
    return lease.kind == gpu.kind and lease.profile == (gpu.profile or gpu.vgpu)


def _outsiders(node: NodeLedger, gpu: GpuRequest) -> Iterator[str]:
    for _, device, vgpu_type, guest in taken_without_lease(node):
        if gpu.passthrough if vgpu_type is None else vgpu_type == gpu.vgpu:
            yield f"guest {quoted(guest.name)}" if guest else f"whoever made {printable(device)}"


def taken_without_lease(node: NodeLedger) -> Iterator[tuple[Card, str, str | None, Guest | None]]:
    """Yield unleased devices that a guest has, or that someone else made. A whole card has no vGPU type."""
    lent = {lease.device for external in node.loans.values() for lease in external.leases}
    for card in node.record.cards:
        devices: list[tuple[str, str | None, bool]] = [(x.device, x.type, x.spare) for x in card.vgpus]
        if card.for_guests == "whole":
            devices.append((card.pci_address or "", None, True))
        for device, vgpu_type, offered in (each for each in devices if each[0] not in lent):
            guest = next((guest for guest in node.guests if guest.holds(device)), None)
            if guest or not offered:
                yield card, device, vgpu_type, guest


def on_offered(state: PoolState, event: events.Offered) -> None:
    before = state.offerings.get(event.name)
    if before and before.configured:
        raise Conflict(f"the config defines {event.name}; change it there, and restart the pool")
    if event.offering is not None:
        _check_new(state, event.offering, before)
        state.offerings[event.name] = event.offering
    elif before is None:
        hint = did_you_mean(event.name, sorted(state.offerings))
        raise NotFound(f"there is no named offering {quoted(event.name)}{hint}")
    else:
        del state.offerings[event.name]
    state.changes.offerings[event.name] = event.offering


def _check_new(state: PoolState, offering: Offering, before: Offering | None) -> None:
    if before is None and offering.name in catalogue(state):
        raise Conflict(f"the name {offering.name} belongs to an offering that Hirsel finds by itself")
    pods = any(
        external.kind == "kubernetes" and external.offering == offering.name
        for external in state.loans.values()
    )
    if pods and (before is None or before.gpu != offering.gpu):
        raise Conflict(
            f"Kubernetes holds {offering.name}, whose slots must be alike; give the new one another name"
        )
    if before is None and len(state.offerings) >= MAX_OFFERINGS:
        raise BadRequest(f"the pool has {MAX_OFFERINGS:,} named offerings, which is the limit")
    if (part := offering.gpu.profile or offering.gpu.vgpu) and not state.term.paused:
        offering_named(state, part)
