"""This module tracks what is advertised, what pods may hold, and what can go back to the pool.

It has no I/O and no clock.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec import Struct

from hirsel.kubernetes.resources import Resource
from hirsel.kubernetes.slots import Slot

FORMAT = 1
LAG = 3.0
"""The kubelet may take this many seconds to list an id that it has allocated, or to hear that one is gone."""


_MISFIT = "the slot is a MIG instance, which a pod cannot use together with the resource's shares"

Ids = Iterable[tuple[str, str]]
"""Each id comes after its resource."""


class Saved(Struct):
    """This is what the plugin serves from when it starts with no controller."""

    format: int = FORMAT
    boot: str = ""
    slots: list[Slot] = []
    given: set[str] = set()
    """A pod may hold any of these slots."""
    replies: dict[str, tuple[str, ...]] = {}
    """This holds the UUIDs in the last reply for each slot. The kubelet keeps that, even through a reboot."""
    drained: str | None = None


class Inventory:
    """The inventory holds the slots that Kubernetes has leased, and which of them pods may be using."""

    def __init__(self, resources: Sequence[Resource], saved: Saved) -> None:
        self.resources = {resource.key: resource for resource in resources}
        self.given, self.replies = set(saved.given), dict(saved.replies)
        self.drained = saved.drained
        """While the node is drained, this says so, and no new pod gets a slot."""
        self.capped: set[str] = set()
        """These are the keys of resources with a capped offering, whose sick slots are returned at once."""
        self.slots: dict[str, Slot] = {}
        self._by_id: dict[str, dict[str, str]] = {}
        self.revision = 0
        """This goes up to have the list sent again, which makes the kubelet bring its record up to date."""
        self._held: set[str] = set()
        self._given_at: dict[str, float] = {}
        self._misfits: set[str] = set()
        """These are the MIG instances of resources that also have sound shares."""
        self._surplus: dict[str, float] = {}
        """This holds the slots that are not wanted any more, each with the time since when."""
        self.set_slots(saved.slots, fresh={slot.lease for slot in saved.slots}, now=0.0)

    def set_slots(self, slots: Iterable[Slot], fresh: set[str], now: float) -> None:
        """Replace all the slots. A pod may already hold one that is neither known nor `fresh`."""
        before, self.slots = self.slots, {slot.name: slot for slot in slots}
        for name, slot in self.slots.items():
            if name not in before and slot.lease not in fresh:
                self.given.add(name)
        if before.keys() != self.slots.keys():
            self._by_id = {}
            for name, slot in self.slots.items():
                self._by_id.setdefault(slot.resource, {}).update(dict.fromkeys(slot.ids(), name))
        self._choose_surplus(now)

    def saved(self, boot: str) -> Saved:
        slots = list(self.slots.values())
        return Saved(boot=boot, slots=slots, given=self.given, replies=self.replies, drained=self.drained)

    def names(self) -> set[str]:
        return {resource.name for resource in self.resources.values()} | self._by_id.keys()

    def by_id(self, resource: str) -> dict[str, str]:
        """Return the name of each id's slot."""
        return self._by_id.get(resource, {})

    def listing(self, resource: str) -> tuple[tuple[str, bool], ...]:
        """Return each slot's name, and whether new pods may have it."""
        return tuple(
            (name, not (self.why_withheld(slot) or self.is_stale(slot) or name in self._surplus))
            for name, slot in sorted(self.slots.items())
            if slot.resource == resource
        )

    def why_withheld(self, slot: Slot) -> str | None:
        misfit = _MISFIT if slot.name in self._misfits else None
        return slot.problem or slot.unlisted or self.drained or misfit

    def needs_replacing(self, slot: Slot) -> bool:
        """Say whether the slot no longer counts: it is of the wrong kind, or it is sick and idle."""
        return slot.name in self._misfits or bool(slot.problem and slot.name not in self.given)

    def is_stale(self, slot: Slot) -> bool:
        """Say whether a pod may hold the slot by the UUID of an instance that has since been made again."""
        return slot.name in self.given and self.has_changed(slot)

    def has_changed(self, slot: Slot) -> bool:
        return self.replies.get(slot.name, slot.uuids) != slot.uuids

    def give(self, slots: Iterable[Slot], now: float) -> None:
        for slot in slots:
            self.given.add(slot.name)
            self.replies[slot.name], self._given_at[slot.name] = slot.uuids, now

    def note_holders(self, listed: Ids, recorded: Ids, complete: bool, asked_at: float) -> None:
        """Note what pods hold, by the kubelet's API and its record.

        A slot that neither has counts as unused only if the two are known to be `complete`.
        """
        self._held, kept = self._slots_with(listed), self._slots_with(recorded)
        for name in self._held | kept:
            self.given.add(name)
            self.replies.setdefault(name, self.slots[name].uuids)
        for name in self.given - self._held - kept if complete else ():
            if self._given_at.get(name, -LAG) + LAG <= asked_at:
                self.given.remove(name)
        self.revision += any(
            name in self._surplus or self.slots[name].problem is not None or self.is_stale(self.slots[name])
            for name in kept - self._held
        )

    def _slots_with(self, ids: Ids) -> set[str]:
        return {name for resource, id in ids if (name := self.by_id(resource).get(id))}

    def take_back(self, now: float) -> list[Slot]:
        """Remove the surplus slots that no pod holds, and that the kubelet has had time to stop choosing."""
        names = {
            name for name, since in self._surplus.items() if name not in self.given and since + LAG <= now
        }
        self.replies = {name: uuids for name, uuids in self.replies.items() if name not in names}
        gone = [self.slots[name] for name in sorted(names)]
        self.set_slots([slot for name, slot in self.slots.items() if name not in names], set(), now)
        return gone

    def _choose_surplus(self, now: float) -> None:
        surplus, self._misfits = [], set()
        for key in {slot.key for slot in self.slots.values()}:
            count = self.resources[key].count if key in self.resources else 0
            slots = [slot for slot in self.slots.values() if slot.key == key]
            if any(not slot.is_mig and not slot.problem for slot in slots):
                self._misfits |= {slot.name for slot in slots if slot.is_mig and not slot.problem}
            going = [
                x
                for x in slots
                if x.name in self._misfits or (key in self.capped and self.needs_replacing(x))
            ]
            surplus += going
            slots = [slot for slot in slots if slot not in going]
            slots.sort(
                key=lambda s: (s.name not in self._held, s.name not in self.given, bool(s.problem), s.number)
            )
            surplus += slots[count:] if count is not None else []
        self._surplus = {slot.name: self._surplus.get(slot.name, now) for slot in surplus}
