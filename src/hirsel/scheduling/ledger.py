"""One node's accounts. Leases count, not present use; use outside the leases is taken off as well."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hirsel.model.cards import Card, Finding
from hirsel.model.records import Node, Place
from hirsel.scheduling.rooms import CardRoom, Room

Turn = tuple[int, int]
"""A job's place in the queue: the lower goes first."""

GRAPHICS_PART = 0.25
"""A desktop may draw with this much of a card before the card stops counting as free."""


class Holding(NamedTuple):
    job: int
    turn: Turn
    place: Place


@dataclass(slots=True)
class CardAccount:
    card: Card
    leased_bytes: int = 0
    foreign_bytes: int = 0
    """Used by processes that the pool did not start."""
    excess_bytes: int = 0
    """Used by the pool's ranks beyond their leases, or on a card where they have none."""
    disturbed: bool = False
    """Enough is used outside the leases that the card cannot be given out whole."""
    held_instances: frozenset[str] = frozenset()
    """The MIG instances that the pool's ranks have leased, or use."""
    foreign_instances: frozenset[str] = frozenset()

    def sound_slices(self) -> list[str]:
        """The UUIDs of what a further task could be started on, under a lease that is already held."""
        card = self.card
        if not card.healthy:
            return []
        if card.mig_mode:
            return [each.uuid for each in card.instances if each.uuid not in self.foreign_instances]
        return [] if self.disturbed or self.excess_bytes else [card.uuid]


class NodeLedger:
    def __init__(self, record: Node, grant_of: Callable[[int], int | None]) -> None:
        self.record = record
        self.keeper: str | None = None
        """The keeper behind the node's link, or `None` while there is no link."""
        self.lost_for = 0.0
        self.disk_problem: str | None = None
        self.leaving = False
        self.findings: tuple[Finding, ...] = ()
        self.clearing: set[int] = set()
        """Attempts that were written off but still run here. Until they are gone, nothing is free."""
        self.dying: set[tuple[int, int]] = set()
        """Their ranks that have yet to end, by ticket and rank."""
        self.holdings: dict[tuple[int, int], Holding] = {}
        """By grant and rank."""
        self._grant_of = grant_of
        self._accounts: list[CardAccount] | None = None
        self._rooms: dict[str, Room] = {}

    @property
    def id(self) -> str:
        return self.record.info.id

    @property
    def name(self) -> str:
        return self.record.info.name

    @property
    def state(self) -> str:
        return "lost" if self.keeper is None else "draining" if self.record.draining else "up"

    @property
    def in_service(self) -> bool:
        """`--each-node` counts it, and so waits for it if it is away."""
        return not self.record.draining and not self.record.dead

    @property
    def obstacle(self) -> str | None:
        """Why nothing can start here, to follow the node's name."""
        if self.keeper is None:
            return "is lost"
        if self.record.draining:
            return "is draining"
        if self.leaving:
            return "is being stopped"
        if self.clearing:
            return "is ending ranks that were requeued while it was lost"
        return self.disk_problem and f"has no room for logs ({self.disk_problem})"

    def hold(self, grant: int, rank: int, holding: Holding) -> None:
        self.holdings[grant, rank] = holding
        self.forget_sums()

    def release(self, grant: int, rank: int) -> None:
        del self.holdings[grant, rank]
        self.forget_sums()

    def read(self, cards: tuple[Card, ...]) -> bool:
        """Take a new reading, and say whether it changes what is free."""
        before = self._free()
        self.record.cards = cards
        self._accounts = None
        if changed := self._free() != before:
            self._rooms.clear()
        return changed

    def forget_sums(self) -> None:
        self._accounts = None
        self._rooms.clear()

    def accounts(self) -> list[CardAccount]:
        if self._accounts is None:
            leased: dict[str, dict[int, int]] = {card.uuid: {} for card in self.record.cards}
            for (grant, _), holding in self.holdings.items():
                for lease in holding.place.leases:
                    by_grant = leased.setdefault(lease.card_uuid, {})
                    by_grant[grant] = by_grant.get(grant, 0) + lease.memory_bytes
            self._accounts = [self._account(card, leased[card.uuid]) for card in self.record.cards]
            for account in self._accounts:
                if account.card.instances:
                    self._count_instances(account)
        return self._accounts

    def room_now(self) -> Room:
        if "now" not in self._rooms:
            info = self.record.info
            millicpus, memory_bytes = self.held()
            cards = [room for account in self._working() for room in self._card_rooms(account, False)]
            self._rooms["now"] = Room(
                info, info.millicpus - millicpus, info.memory_bytes - memory_bytes, cards
            )
        return self._rooms["now"]

    def room_drained(self) -> Room:
        """The room there would be if the pool's own jobs ended."""
        if "drained" not in self._rooms:
            info = self.record.info
            cards = [room for account in self._working() for room in self._card_rooms(account, True)]
            load = self.held()[0] / info.millicpus + sum(card.load for card in cards) / max(1, len(cards))
            self._rooms["drained"] = Room(info, info.millicpus, info.memory_bytes, cards, load)
        return self._rooms["drained"]

    def room_ever(self) -> Room:
        """The room there would be if every card were healthy and nobody used it."""
        if "ever" not in self._rooms:
            info = self.record.info
            cards = [CardRoom(c, c.memory_bytes, True) for c in self.record.cards if not c.mig_mode]
            cards += [
                CardRoom(card, instance.memory_bytes, False, instance=instance)
                for card in self.record.cards
                for instance in card.instances
            ]
            self._rooms["ever"] = Room(info, info.millicpus, info.memory_bytes, cards)
        return self._rooms["ever"]

    def held(self) -> tuple[int, int]:
        """The thousandths of a CPU, and the bytes of RAM, that ranks hold."""
        places = [holding.place for holding in self.holdings.values()]
        return sum(place.millicpus for place in places), sum(place.memory_bytes for place in places)

    def _working(self) -> Iterator[CardAccount]:
        return (a for a in self.accounts() if a.card.healthy)

    def _free(self) -> list[object]:
        return [
            (
                *identity(a.card),
                a.card.healthy,
                a.foreign_bytes,
                a.excess_bytes,
                a.disturbed,
                a.held_instances,
                a.foreign_instances,
            )
            for a in self.accounts()
        ]

    def _card_rooms(self, account: CardAccount, drained: bool) -> Iterator[CardRoom]:
        card, foreign = account.card, account.foreign_bytes
        for instance in card.instances:
            held = instance.uuid in account.held_instances
            busy = instance.uuid in account.foreign_instances or (held and not drained)
            free_bytes = 0 if busy else instance.memory_bytes
            yield CardRoom(card, free_bytes, False, load=float(held and drained), instance=instance)
        if card.mig_mode:
            return
        taken = 0 if drained else account.leased_bytes + account.excess_bytes
        yield CardRoom(
            card,
            free_bytes=card.memory_bytes - foreign - taken,
            whole=not taken and not account.disturbed,
            slack_bytes=foreign if foreign <= self.record.info.foreign_tolerance else 0,
            load=account.leased_bytes / max(1, card.memory_bytes) if drained else 0.0,
        )

    def _count_instances(self, account: CardAccount) -> None:
        leases = (lease for holding in self.holdings.values() for lease in holding.place.leases)
        leased = {lease.uuid for lease in leases if lease.card_uuid == account.card.uuid}
        used, foreign = set(), set()
        for process in account.card.processes:
            if process.instance is None:
                continue
            if process.ticket is not None:
                if self._grant_of(process.ticket) is not None:
                    used.add(process.instance)
            elif process.user is not None or process.instance not in leased:
                foreign.add(process.instance)
        account.held_instances, account.foreign_instances = frozenset(leased | used), frozenset(foreign)

    def _account(self, card: Card, leased: dict[int, int]) -> CardAccount:
        account = CardAccount(card, sum(leased.values()))
        if not card.used_bytes and not card.processes:
            return account
        used: dict[int, int] = {}
        ours = strangers = graphics = 0
        for process in card.processes:
            size = process.memory_bytes or 0
            if process.ticket is not None:
                ours += size
                if (grant := self._grant_of(process.ticket)) is not None:
                    used[grant] = used.get(grant, 0) + size
            elif process.user is not None:
                strangers += size
            if process.graphics and process.ticket is None:
                graphics += size
        listed = sum(process.memory_bytes or 0 for process in card.processes)
        # Memory with no known owner is most likely the leaseholders', as far as their leases go.
        unexplained = max(card.used_bytes or 0, listed) - ours - strangers
        unspent = sum(max(0, size - used.get(grant, 0)) for grant, size in leased.items())
        account.foreign_bytes = strangers + max(0, unexplained - unspent)
        account.excess_bytes = sum(max(0, size - leased.get(grant, 0)) for grant, size in used.items())
        desktop = min(graphics, int(card.memory_bytes * GRAPHICS_PART))
        account.disturbed = account.foreign_bytes - desktop > self.record.info.foreign_tolerance
        return account


def identity(card: Card) -> tuple[object, ...]:
    """What is worth storing of a card: the rest is read anew within seconds."""
    return (
        card.uuid,
        card.index,
        card.model,
        card.memory_bytes,
        card.mig_mode,
        card.instances,
        card.nvlink_peers,
    )
