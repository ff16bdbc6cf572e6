"""A restriction is what reservations and planned maintenance leave to one kind of job."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hirsel.model.records import Placement
from hirsel.scheduling.resources.capacity import Capacity
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.resources.memo import memoized

CPUS_KEPT = 1000
"""Each booked card that is idle keeps these thousandths of a CPU, so that a job can start on it."""


@dataclass(frozen=True, slots=True, eq=False)
class Restriction:
    """The cards and nodes that a job must keep off. They are cached, and compare by identity."""

    cards: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """By node, the UUIDs of its closed cards."""
    nodes: frozenset[str] = frozenset()
    """The nodes that are closed altogether."""
    only: Mapping[str, frozenset[str]] | None = None
    """For the job of a reservation, the only cards that it may use, by node."""

    def allows(self, places: Iterable[Placement]) -> bool:
        """Return whether these placements keep off the closed cards and nodes."""
        for place in places:
            used = {lease.card_uuid for lease in place.leases}
            if self._closes(place.node) or not used.isdisjoint(self.cards.get(place.node, ())):
                return False
            if self.only is not None and not used <= self.only[place.node]:
                return False
        return True

    def apply(self, capacity: Capacity) -> Capacity:
        """Return the part of a node's capacity that the job may use."""
        node = capacity.info.id
        if self._closes(node):
            return _nothing_of(capacity, None)
        if self.only is not None:
            return _with_only(capacity, self.only[node])
        closed = self.cards.get(node)
        return _without(capacity, closed) if closed else capacity

    def of_all(self, capacities: list[Capacity]) -> list[Capacity]:
        return capacities if self is UNRESTRICTED else [self.apply(each) for each in capacities]

    def left_on(self, nodes: Mapping[str, NodeLedger]) -> dict[str, Capacity]:
        """Return what the job may use now of each node on which it is restricted."""
        ids = nodes if self.only is not None else (*self.cards, *self.nodes)
        return {id: self.apply(nodes[id].free()) for id in ids}

    def _closes(self, node: str) -> bool:
        return node in self.nodes or (self.only is not None and node not in self.only)


UNRESTRICTED = Restriction()


@memoized
def _nothing_of(capacity: Capacity, _: None) -> Capacity:
    return Capacity(capacity.info, 0, 0, [])


@memoized
def _with_only(capacity: Capacity, uuids: frozenset[str]) -> Capacity:
    cards = [each for each in capacity.cards if each.card.uuid in uuids]
    partitioners = [each for each in capacity.partitioners if each.card.uuid in uuids]
    return Capacity(
        capacity.info, capacity.millicpus, capacity.memory_bytes, cards, partitioners, capacity.load
    )


@memoized
def _without(capacity: Capacity, uuids: frozenset[str]) -> Capacity:
    cards = [each for each in capacity.cards if each.card.uuid not in uuids]
    partitioners = [each for each in capacity.partitioners if each.card.uuid not in uuids]
    idle = {each.card.uuid for each in capacity.cards if each.whole or (each.instance and each.free_bytes)}
    idle.update(each.card.uuid for each in capacity.partitioners)
    # One CPU is never kept, or nothing else could run on a small node.
    kept = min(CPUS_KEPT * len(idle & uuids), max(0, capacity.info.millicpus - CPUS_KEPT))
    millicpus = max(0, capacity.millicpus - kept)
    return Capacity(capacity.info, millicpus, capacity.memory_bytes, cards, partitioners, capacity.load)
