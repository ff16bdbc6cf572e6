"""Keeps room for a job that waits, so that smaller jobs behind it cannot starve it.

Jobs behind it may together hold only what it will not need. So it starts, at the latest, when the
ranks that were there before it have ended.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from hirsel.model.records import Place
from hirsel.model.spec import Needs
from hirsel.scheduling.ledger import NodeLedger, Turn
from hirsel.scheduling.rooms import Room


@dataclass(slots=True)
class Reservation:
    job: int
    turn: Turn
    needs: Needs
    places: dict[str, list[Place]]
    """By node."""
    keeps_cpus: bool = False
    """CPUs and RAM are kept only once the cards are there; until then they would idle for nothing."""

    def still_fits(self, drained: Iterable[Room]) -> bool:
        rooms = {room.info.id: room for room in drained}
        return all(node in rooms and self._holds(rooms[node], places) for node, places in self.places.items())

    def limit(self, node: NodeLedger, room: Room) -> Room:
        """What is left of `room` for a job behind this one."""
        if (wanted := self.places.get(node.id)) is None:
            return room
        claims = wanted + [holding.place for holding in node.job_holdings() if holding.turn > self.turn]
        kept, claimed = _bytes_by_card(wanted), _bytes_by_card(claims)
        spare = {c.uuid: c.free_bytes - claimed[c.uuid] for c in node.room_drained().cards}
        cards = [
            replace(card, whole=False, free_bytes=min(card.free_bytes, spare[card.uuid]))
            if card.uuid in kept
            else card
            for card in room.cards
        ]
        millicpus, memory_bytes = room.millicpus, room.memory_bytes
        if self.keeps_cpus:
            millicpus = min(millicpus, room.info.millicpus - sum(p.millicpus for p in claims))
            memory_bytes = min(memory_bytes, room.info.memory_bytes - sum(p.memory_bytes for p in claims))
        leases = [lease for place in wanted for lease in place.leases]
        return Room(
            room.info, millicpus, memory_bytes, cards, [stock.without(leases) for stock in room.stocks]
        )

    def _holds(self, room: Room, places: list[Place]) -> bool:
        gpu = self.needs.gpu
        shares = {card.uuid: card.shares(gpu) for card in room.cards} if gpu else {}
        leases = [lease for place in places for lease in place.leases]
        shares |= {lease.uuid: 1 for lease in leases if any(stock.fits(lease) for stock in room.stocks)}
        wanted = Counter(lease.uuid for lease in leases)
        return (
            sum(place.millicpus for place in places) <= room.millicpus
            and sum(place.memory_bytes for place in places) <= room.memory_bytes
            and all(count <= shares.get(uuid, 0) for uuid, count in wanted.items())
        )


def _bytes_by_card(places: list[Place]) -> Counter[str]:
    total: Counter[str] = Counter()
    for place in places:
        for lease in place.leases:
            total[lease.uuid] += lease.memory_bytes
    return total
