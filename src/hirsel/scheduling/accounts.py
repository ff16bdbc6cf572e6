"""One card's account. Leases count, not present use; use outside the leases is taken off as well."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from hirsel.model.cards import Card
from hirsel.model.guests import Guest
from hirsel.model.records import Lease
from hirsel.model.slices import Cut
from hirsel.scheduling.rooms import CardRoom
from hirsel.scheduling.stocks import GuestStock, MigStock, Stock, cut_of

NO_GRANT = 0
"""Stands for the grant of a lease whose MIG instance is still being made."""

GRAPHICS_PART = 0.25
"""A desktop may draw with this much of a card before the card stops counting as free."""

GrantOf = Callable[[int], int | None]


@dataclass(slots=True)
class CardAccount:
    card: Card
    granted: list[tuple[int, Lease]] = field(default_factory=list)
    """Jobs' leases, each with its grant."""
    lent: list[Lease] = field(default_factory=list)
    """The leases of loans."""
    leased_bytes: int = 0
    lent_bytes: int = 0
    foreign_bytes: int = 0
    """Used by processes that the pool did not start."""
    excess_bytes: int = 0
    """Used by the pool's ranks beyond their leases, or on a card where they have none."""
    disturbed: bool = False
    """Enough is used outside the leases that the card cannot be given out whole."""
    held_instances: frozenset[str] = frozenset()
    """The MIG instances that are leased, or that the pool's ranks use."""
    foreign_instances: frozenset[str] = frozenset()

    @property
    def leases(self) -> list[Lease]:
        return [lease for _, lease in self.granted] + self.lent

    def add_up(self, grant_of: GrantOf, tolerance: int) -> None:
        self.lent_bytes = sum(lease.memory_bytes for lease in self.lent)
        self.leased_bytes = self.lent_bytes + sum(lease.memory_bytes for _, lease in self.granted)
        if (self.card.used_bytes or self.card.processes) and not self.card.for_guests:
            self._count_use(grant_of, tolerance)
        if self.card.promised_bytes:  # whose processes are among the strangers
            self.foreign_bytes, self.disturbed = max(self.foreign_bytes, self.card.promised_bytes), True
        if self.card.instances:
            self._count_instances(grant_of)

    def sound_slices(self) -> list[str]:
        """The UUIDs of what a further task could be started on, under a lease that is already held."""
        card = self.card
        if not card.healthy:
            return []
        if card.mig_mode:
            return [each.uuid for each in card.instances if each.uuid not in self.foreign_instances]
        return [] if self.disturbed or self.excess_bytes else [card.uuid]

    def _count_instances(self, grant_of: GrantOf) -> None:
        leased, lent = {lease.uuid for lease in self.leases}, {lease.uuid for lease in self.lent}
        used, foreign = set(), set(self.card.promised_instances)
        for process in self.card.processes:
            if process.instance is None:
                continue
            if process.ticket is not None:
                if grant_of(process.ticket) is not None:
                    used.add(process.instance)
            elif process.instance not in (leased if process.user is None else lent):
                foreign.add(process.instance)
        self.held_instances, self.foreign_instances = frozenset(leased | used), frozenset(foreign)

    def _count_use(self, grant_of: GrantOf, tolerance: int) -> None:
        card = self.card
        leased: Counter[int] = Counter()
        used: Counter[int] = Counter()
        for holder, lease in self.granted:
            leased[holder] += lease.memory_bytes
        ours = strangers = graphics = 0
        for process in card.processes:
            size = process.memory_bytes or 0
            if process.ticket is not None:
                ours += size
                if (grant := grant_of(process.ticket)) is not None:
                    used[grant] += size
            elif process.user is not None:
                strangers += size
            if process.graphics and process.ticket is None:
                graphics += size
        listed = sum(process.memory_bytes or 0 for process in card.processes)
        # Memory with no known owner is most likely the leaseholders', as far as their leases go.
        unexplained = max(card.used_bytes or 0, listed) - ours - strangers
        outside = strangers + max(0, unexplained - (leased - used).total())
        self.foreign_bytes = max(0, outside - self.lent_bytes)  # the pool does not start a loan's processes
        self.excess_bytes = (used - leased).total()
        desktop = min(graphics, int(card.memory_bytes * GRAPHICS_PART))
        self.disturbed = self.foreign_bytes - desktop > tolerance


def card_rooms(account: CardAccount, tolerance: int, drained: bool) -> Iterator[CardRoom]:
    """The card itself, or those of its instances that stay as they are. `drained` imagines the jobs gone."""
    card, foreign = account.card, account.foreign_bytes
    if card.undivided:
        taken = account.lent_bytes if drained else account.leased_bytes + account.excess_bytes
        yield CardRoom(
            card,
            free_bytes=card.memory_bytes - foreign - taken,
            whole=not taken and not account.disturbed,
            slack_bytes=foreign if foreign <= tolerance and not card.promised_bytes else 0,
            load=account.leased_bytes / max(1, card.memory_bytes) if drained else 0.0,
        )
    elif card.for_guests is None:
        ours, busy = {cut.start for cut in card.cuts if cut.ours}, _busy_instances(account, drained)
        for instance in card.instances:
            if instance.start not in ours:
                load = float(drained and instance.uuid in account.held_instances)
                free_bytes = 0 if instance.uuid in busy else instance.memory_bytes
                yield CardRoom(card, free_bytes, False, load=load, instance=instance)


def stock_of(account: CardAccount, guests: Sequence[Guest], drained: bool) -> Stock | None:
    card = account.card
    if card.for_guests:
        claimed = frozenset(device for guest in guests for device in (*guest.defined, *guest.live))
        return GuestStock(card, tuple(account.lent), claimed)
    if not card.mig_profiles:
        return None
    now = _busy_cuts(account, drained=False)
    return MigStock(card, _busy_cuts(account, drained=True), now) if drained else MigStock(card, now)


def _busy_instances(account: CardAccount, drained: bool) -> frozenset[str]:
    held = frozenset(lease.uuid for lease in account.lent) if drained else account.held_instances
    return held | account.foreign_instances


def _busy_cuts(account: CardAccount, drained: bool) -> frozenset[Cut]:
    card, busy = account.card, _busy_instances(account, drained)
    starts = {instance.start for instance in card.instances if instance.uuid in busy}
    cuts = {Cut(cut.profile, cut.start, cut.size) for cut in card.cuts if not cut.ours or cut.start in starts}
    leased = (cut_of(card, lease) for lease in (account.lent if drained else account.leases))
    return frozenset(cuts.union(filter(None, leased)))
