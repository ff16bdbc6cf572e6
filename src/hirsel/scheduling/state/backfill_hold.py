"""Room that is kept for a job that waits. Jobs behind it may pass it only if they cannot delay it.

Where time limits tell when it can start, a job that will have ended by then may use anything. Otherwise jobs
behind it may together hold only what it will not need, unless it can evict them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.records import Placement
from hirsel.scheduling.resources.capacity import Capacity
from hirsel.scheduling.resources.ledger import NodeLedger


@dataclass(slots=True, eq=False)
class BackfillHold:
    job: int
    needs: ResourceRequest
    places: dict[str, list[Placement]]
    """By node."""
    last_ticket: int
    """When it was made. Later grants have passed it."""
    start: float | None = None
    """The latest that it will start, if that can be told."""
    leaving: set[int] = field(default_factory=set)
    """The grants that will have gone by then, or that it can evict."""
    evicted: bool = False
    """Its places were emptied for it, so they are its own whatever becomes of the turns meanwhile."""
    keeps_cpus: bool = True
    """With no start in sight, CPUs and RAM are kept only once the cards are there, or they would idle."""

    def all_places(self) -> list[Placement]:
        return [place for each in self.places.values() for place in each]

    def kept(self, node: str) -> list[Placement]:
        places = self.places.get(node, [])
        return places if self.keeps_cpus else [Placement(node, 0, 0, place.leases) for place in places]

    def slices(self) -> set[tuple[str, str]]:
        """Its cards by node, or for a job with none, the node itself."""
        places = self.all_places()
        return {(x.node, card) for x in places for card in [y.card_uuid for y in x.leases] or [""]}

    def still_fits(self, drained: Iterable[Capacity]) -> bool:
        capacities = {capacity.info.id: capacity for capacity in drained}
        return all(
            node in capacities and self._holds(capacities[node], places)
            for node, places in self.places.items()
        )

    def limit(self, node: NodeLedger, capacity: Capacity, others: list[Placement]) -> Capacity:
        """What is left of `room` for a job behind this one. `others` are kept there for jobs ahead of it."""
        wanted = self.places[node.id]
        claims = wanted + others + [holding.place for holding in node.preparing.values()]
        claims += [
            holding.place
            for (grant, _), holding in node.holdings.items()
            if grant not in self.leaving and (self.start is not None or grant > self.last_ticket)
        ]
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
        if self.keeps_cpus:
            millicpus = min(millicpus, capacity.info.millicpus - sum(p.millicpus for p in claims))
            memory_bytes = min(memory_bytes, capacity.info.memory_bytes - ram)
        leases = [lease for place in wanted for lease in place.leases]
        return Capacity(
            capacity.info,
            millicpus,
            memory_bytes,
            cards,
            [partitioner.without(leases) for partitioner in capacity.partitioners],
        )

    def _holds(self, capacity: Capacity, places: list[Placement]) -> bool:
        gpu = self.needs.gpu
        shares = {card.uuid: card.shares(gpu) for card in capacity.cards} if gpu else {}
        leases = [lease for place in places for lease in place.leases]
        shares |= {
            lease.uuid: 1
            for lease in leases
            if any(partitioner.fits(lease) for partitioner in capacity.partitioners)
        }
        wanted = Counter(lease.uuid for lease in leases)
        ram = sum(place.memory_bytes for place in places)
        shared = sum(lease.memory_bytes for lease in leases if lease.kind == "share")
        return (
            sum(place.millicpus for place in places) <= capacity.millicpus
            and ram <= capacity.memory_bytes
            and all(
                ram + shared <= c.free_bytes + c.slack_bytes
                for c in capacity.cards
                if ram and c.card.integrated
            )
            and all(count <= shares.get(uuid, 0) for uuid, count in wanted.items())
        )


def by_node(places: Iterable[Placement]) -> dict[str, list[Placement]]:
    grouped: dict[str, list[Placement]] = {}
    for place in places:
        grouped.setdefault(place.node, []).append(place)
    return grouped


def limited_capacities(
    nodes: dict[str, NodeLedger], reservations: Iterable[BackfillHold]
) -> dict[str, Capacity]:
    """By node, what these reservations leave where they keep any."""
    capacities: dict[str, Capacity] = {}
    kept: dict[str, list[Placement]] = {}
    for reservation in reservations:
        for id, places in reservation.places.items():
            others = kept.setdefault(id, [])
            capacities[id] = reservation.limit(nodes[id], capacities.get(id) or nodes[id].free(), others)
            others += places if reservation.start is not None else []
    return capacities


def _bytes_by_card(places: list[Placement]) -> Counter[str]:
    total: Counter[str] = Counter()
    for place in places:
        for lease in place.leases:
            total[lease.uuid] += lease.memory_bytes
    return total
