"""Backfill holds set capacity aside for a waiting job. Later jobs may pass only if they cannot delay it.

Where time limits tell when the waiting job can start, a job that will have ended by then may use anything.
Otherwise later jobs may together hold only what the waiting job will not need, unless it can evict them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from hirsel.model.records import Placement
from hirsel.scheduling.resources.allocation import JobAllocation
from hirsel.scheduling.resources.capacity import Capacity
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.resources.restriction import UNRESTRICTED, Restriction


def kept_on(node: NodeLedger, holds: Iterable[JobAllocation]) -> list[Placement]:
    """Return what these holds set aside on a node."""
    return [
        place if hold.keeps_cpus else Placement(node.id, 0, 0, place.leases)
        for hold in holds
        for place in hold.by_node.get(node.id, ())
    ]


def cards_of(hold: JobAllocation) -> set[tuple[str, str]]:
    """Return a hold's cards by node, or for a job with none, the node itself."""
    return {(x.node, card) for x in hold.places for card in [y.card_uuid for y in x.leases] or [""]}


def still_fits(hold: JobAllocation, among: Iterable[Capacity]) -> bool:
    capacities = {capacity.info.id: capacity for capacity in among}
    return all(
        node in capacities and _fits(hold, capacities[node], places) for node, places in hold.by_node.items()
    )


def unreserved(
    nodes: Mapping[str, NodeLedger],
    holds: Iterable[JobAllocation],
    among: Iterable[NodeLedger],
    restriction: Restriction = UNRESTRICTED,
) -> list[Capacity]:
    """Return what is free on some nodes, less what is held for the jobs that wait."""
    limited = limited_capacities(nodes, holds, restriction)
    return [limited.get(node.id) or node.free() for node in among]


def limited_capacities(
    nodes: Mapping[str, NodeLedger], holds: Iterable[JobAllocation], restriction: Restriction = UNRESTRICTED
) -> dict[str, Capacity]:
    """Return the capacity that these holds and the restriction leave, for each node that they bear on."""
    capacities = restriction.left_on(nodes)
    kept: dict[str, list[Placement]] = {}
    for hold in holds:
        for id, places in hold.by_node.items():
            others = kept.setdefault(id, [])
            capacities[id] = _limit(hold, nodes[id], capacities.get(id) or nodes[id].free(), others)
            others += places if hold.start is not None else []
    return capacities


def _limit(hold: JobAllocation, node: NodeLedger, capacity: Capacity, others: list[Placement]) -> Capacity:
    """Return what a job behind this hold may use of `capacity`. `others` are held for jobs ahead of it."""
    wanted = hold.by_node[node.id]
    claims = wanted + others
    for each in node.job_allocations():
        in_the_way = each.id not in hold.leaving and (hold.start is not None or each.id > hold.id)
        if each.state == "preparing" or in_the_way:
            claims += each.by_node[node.id]
    kept, claimed = _bytes_by_card(wanted), _bytes_by_card(claims)
    ram = sum(place.memory_bytes for place in claims)
    spare = {
        c.uuid: 0
        if c.card.exclusive and c.uuid in kept
        else c.free_bytes - claimed[c.uuid] - ram * c.card.integrated
        for c in node.free_if_drained().cards
    }
    keeps_ram = any(place.memory_bytes for place in wanted)
    cards = [
        replace(card, whole=False, free_bytes=min(card.free_bytes, spare[card.uuid]))
        if card.uuid in kept or (card.card.integrated and keeps_ram)
        else card
        for card in capacity.cards
    ]
    millicpus, memory_bytes = capacity.millicpus, capacity.memory_bytes
    if hold.keeps_cpus:
        millicpus = min(millicpus, capacity.info.millicpus - sum(p.millicpus for p in claims))
        memory_bytes = min(memory_bytes, capacity.info.memory_bytes - ram)
    leases = [lease for place in wanted for lease in place.leases]
    partitioners = [partitioner.without(leases) for partitioner in capacity.partitioners]
    return Capacity(capacity.info, millicpus, memory_bytes, cards, partitioners)


def _fits(hold: JobAllocation, capacity: Capacity, places: list[Placement]) -> bool:
    gpu = hold.needs.gpu if hold.needs else None
    shares = {card.uuid: card.shares(gpu) for card in capacity.cards} if gpu else {}
    leases = [lease for place in places for lease in place.leases]
    shares |= {lease.uuid: 1 for lease in leases if any(each.fits(lease) for each in capacity.partitioners)}
    wanted = Counter(lease.uuid for lease in leases)
    ram = sum(place.memory_bytes for place in places)
    shared = sum(lease.memory_bytes for lease in leases if lease.kind == "share")
    integrated = [card for card in capacity.cards if ram and card.card.integrated]
    return (
        sum(place.millicpus for place in places) <= capacity.millicpus
        and ram <= capacity.memory_bytes
        and all(ram + shared <= card.free_bytes + card.slack_bytes for card in integrated)
        and all(count <= shares.get(uuid, 0) for uuid, count in wanted.items())
    )


def _bytes_by_card(places: list[Placement]) -> Counter[str]:
    total: Counter[str] = Counter()
    for place in places:
        for lease in place.leases:
            total[lease.uuid] += lease.memory_bytes
    return total
