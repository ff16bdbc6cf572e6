"""A card's free memory is what its allocations leave, used or not, less any use outside them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from hirsel.model.gpus.cards import Card
from hirsel.model.gpus.partitions import Cut
from hirsel.model.guests import Guest
from hirsel.model.records import DeviceAssignment
from hirsel.scheduling.resources.attribution import NO_USE, CardUse, GrantOf, attribute
from hirsel.scheduling.resources.baseline import Baseline
from hirsel.scheduling.resources.capacity import CardCapacity
from hirsel.scheduling.resources.partitions import GuestPartitioner, MigPartitioner, Partitioner, cut_of

NO_GRANT = 0
"""This stands for the grant of a device whose MIG instance is still being made."""

_RAM_PART = 0.25
"""Jobs may hold this much of an integrated card's memory as RAM before it stops counting as free."""


@dataclass(slots=True)
class CardAccount:
    """One card, with the devices that are allocated on it and what its last reading adds to them."""

    card: Card
    granted: list[tuple[int, DeviceAssignment]] = field(default_factory=list)
    """The devices that jobs hold, each with its grant."""
    granted_bytes: int = 0
    lent: list[DeviceAssignment] = field(default_factory=list)
    """The devices of external leases."""
    leased_bytes: int = 0
    lent_bytes: int = 0
    ram_bytes: int = 0
    """The RAM that jobs hold, if the card's memory is the system's."""
    use: CardUse = NO_USE
    held_instances: frozenset[str] = frozenset()
    """The MIG instances that are leased, or that the pool's ranks use."""
    foreign_instances: frozenset[str] = frozenset()

    @property
    def leases(self) -> list[DeviceAssignment]:
        return [lease for _, lease in self.granted] + self.lent

    @property
    def foreign_bytes(self) -> int:
        return self.use.foreign_bytes

    @property
    def excess_bytes(self) -> int:
        return self.use.excess_bytes

    @property
    def disturbed(self) -> bool:
        return self.use.disturbed

    def add_up(
        self, grant_of: GrantOf, tolerance: int, baseline: Baseline, use: CardUse | None = None
    ) -> None:
        """Total the allocations, and attribute the card's reading unless its `use` is given."""
        card = self.card
        self.lent_bytes = sum(lease.memory_bytes for lease in self.lent)
        self.leased_bytes = self.lent_bytes + self.granted_bytes
        if use is not None:
            self.use = use
        elif (card.used_bytes or card.processes or card.process_list == "none") and not card.for_guests:
            self.use = attribute(card, self.granted, self.lent_bytes, baseline, grant_of, tolerance)
        if card.promised_bytes:  # whose processes count as foreign
            foreign = max(self.foreign_bytes, card.promised_bytes + self.use.desktop_bytes)
            self.use = replace(self.use, foreign_bytes=foreign, disturbed=True, foreign_context=True)
        if card.instances:
            self._count_instances()

    def sound_slices(self) -> list[str]:
        """Return the UUIDs of the slices on which an existing grant could start a further task."""
        card = self.card
        if not card.healthy:
            return []
        if card.mig_mode:
            return [each.uuid for each in card.instances if each.uuid not in self.foreign_instances]
        return [] if self.disturbed or self.excess_bytes else [card.uuid]

    def _count_instances(self) -> None:
        leased, lent = {lease.uuid for lease in self.leases}, {lease.uuid for lease in self.lent}
        used, foreign = set(), set(self.card.promised_instances)
        for process in self.card.processes:
            if process.instance is None:
                continue
            if process.ticket is not None:
                used.add(process.instance)  # even if it has ended, its memory is not yet free
            elif process.pid in self.use.presumed:
                continue
            elif process.instance not in (leased if process.user is None else lent):
                foreign.add(process.instance)
        self.held_instances, self.foreign_instances = frozenset(leased | used), frozenset(foreign)


def card_capacity(account: CardAccount, tolerance: int, drained: bool) -> CardCapacity:
    """Return the capacity of an undivided card. `drained` imagines the jobs gone."""
    card, use = account.card, account.use
    taken = account.lent_bytes if drained else account.leased_bytes + use.excess_bytes
    ram = 0 if drained else account.ram_bytes
    load = account.leased_bytes / max(1, card.memory_bytes) if drained else 0.0
    occupied = bool(taken) or (use.freeing and not drained)
    if card.exclusive and (occupied or use.foreign_context):
        return CardCapacity(card, free_bytes=0, whole=False, load=load)
    desktop = use.desktop_bytes if use.disturbed else use.foreign_bytes
    return CardCapacity(
        card,
        free_bytes=card.memory_bytes - use.foreign_bytes - taken - ram,
        whole=not occupied and not use.disturbed and ram <= card.memory_bytes * _RAM_PART,
        slack_bytes=use.foreign_bytes if use.foreign_bytes <= tolerance and not card.promised_bytes else 0,
        load=load,
        desktop_bytes=desktop if desktop > tolerance else 0,
    )


def card_capacities(account: CardAccount, tolerance: int, drained: bool) -> Iterator[CardCapacity]:
    """Yield the card, or those of its instances that stay as they are. `drained` imagines the jobs gone."""
    card = account.card
    if card.undivided:
        yield card_capacity(account, tolerance, drained)
    elif card.for_guests is None:
        ours, busy = {cut.start for cut in card.cuts if cut.ours}, _busy_instances(account, drained)
        for instance in card.instances:
            if instance.start not in ours:
                load = float(drained and instance.uuid in account.held_instances)
                free_bytes = 0 if instance.uuid in busy else instance.memory_bytes
                yield CardCapacity(card, free_bytes, False, load=load, instance=instance)


def partitioner_of(account: CardAccount, guests: Sequence[Guest], drained: bool) -> Partitioner | None:
    card = account.card
    if card.for_guests:
        claimed = frozenset(device for guest in guests for device in (*guest.defined, *guest.live))
        return GuestPartitioner(card, tuple(account.lent), claimed)
    if not card.mig_profiles:
        return None
    leaving = _busy_cuts(account, drained=False) if drained else frozenset()
    return MigPartitioner(card, _busy_cuts(account, drained), leaving)


def _busy_instances(account: CardAccount, drained: bool) -> frozenset[str]:
    held = frozenset(lease.uuid for lease in account.lent) if drained else account.held_instances
    return held | account.foreign_instances


def _busy_cuts(account: CardAccount, drained: bool) -> frozenset[Cut]:
    card, busy = account.card, _busy_instances(account, drained)
    starts = {instance.start for instance in card.instances if instance.uuid in busy}
    cuts = {Cut(cut.profile, cut.start, cut.size) for cut in card.cuts if not cut.ours or cut.start in starts}
    leased = (cut_of(card, lease) for lease in (account.lent if drained else account.leases))
    return frozenset(cuts.union(filter(None, leased)))
