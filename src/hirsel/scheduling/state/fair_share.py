"""Fair share tracks what each user holds and has lately held. GPU is counted in thousandths of a card."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hirsel.model.jobs.spec import WHOLE_CARD_OFFERING
from hirsel.model.quotas import Quota, format_cards
from hirsel.model.records import DeviceAssignment, Placement, card_of
from hirsel.model.units import format_cpus, format_size
from hirsel.scheduling.resources.allocation import Load
from hirsel.scheduling.resources.ledger import NodeLedger

LOOK_AHEAD = 600.0
"""What is held now weighs as if it had been held this many seconds more, so users alternate at once."""
_LN_2 = math.log(2)


def total(*loads: Load) -> Load:
    summed = Load()
    for load in loads:
        summed.add(load)
    return summed


def load_of(nodes: Mapping[str, NodeLedger], places: Iterable[Placement]) -> Load:
    load = Load()
    for place in places:
        load.millicpus += place.millicpus
        load.memory_bytes += place.memory_bytes
        if place.offering:
            load.offerings[place.offering] += 1
        for lease in place.leases:
            load.millicards += millicards_of(nodes[place.node], lease)
            if lease.kind != "share":
                load.offerings[lease.profile or WHOLE_CARD_OFFERING] += 1
    return load


def millicards_of(node: NodeLedger, lease: DeviceAssignment) -> int:
    if lease.kind == "whole":
        return 1000
    size = card.memory_bytes if (card := card_of(lease, node.record.cards)) else 0
    return max(1, round(1000 * lease.memory_bytes / size - 0.49)) if size else 1000


def excess(quota: Quota, held: Load, more: Load) -> str | None:
    """Name the part of the quota that `more` would exceed, if any, as in `2 GPUs`."""
    if passes(quota.millicards, held.millicards, more.millicards):
        return format_cards(quota.millicards or 0)
    for name, most in quota.offerings.items():
        if passes(most, held.offerings[name], more.offerings[name]):
            return f"{most} of {name}"
    if passes(quota.millicpus, held.millicpus, more.millicpus):
        return format_cpus(quota.millicpus or 0)
    if passes(quota.memory_bytes, held.memory_bytes, more.memory_bytes):
        return f"{format_size(quota.memory_bytes or 0)} of RAM"
    return None


def passes(limit: int | None, held: int, more: int) -> bool:
    return limit is not None and more > 0 and held + more > limit


@dataclass(slots=True)
class Tally:
    """Card-seconds that are not stored yet."""

    leased: float = 0.0
    idle: float = 0.0
    outside: float = 0.0
    weight: float = 0.0


@dataclass(slots=True)
class Group:
    """What the members of a group hold together."""

    name: str
    held: Load = field(default_factory=Load)
    non_preemptible: Load = field(default_factory=Load)


@dataclass(slots=True)
class User:
    """One user's present load and decaying past usage."""

    half_life: float
    at: float
    recent: float = 0.0
    """Card-seconds up to `at`, each counting for half as much with every half-life."""
    held: Load = field(default_factory=Load)
    non_preemptible: Load = field(default_factory=Load)
    """The part of `held` that cannot be preempted, which is what a quota limits."""
    tally: Tally = field(default_factory=Tally)
    groups: tuple[Group, ...] = ()

    def weight(self, now: float) -> float:
        """Return the user's fair-share weight. The user with the lower weight goes first."""
        self.catch_up(now)
        return self.recent + self.held.weight * LOOK_AHEAD

    def take(self, load: Load, non_preemptible: bool, now: float, sign: int = 1) -> None:
        self.catch_up(now)
        self.held.add(load, sign)
        if non_preemptible:
            self.non_preemptible.add(load, sign)
        for group in self.groups:
            group.held.add(load, sign)
            if non_preemptible:
                group.non_preemptible.add(load, sign)

    def join(self, groups: tuple[Group, ...]) -> None:
        """Count what the user holds towards these groups, and no longer towards their earlier ones."""
        for sign, some in ((-1, self.groups), (1, groups)):
            for group in some:
                group.held.add(self.held, sign)
                group.non_preemptible.add(self.non_preemptible, sign)
        self.groups = groups

    def catch_up(self, now: float) -> None:
        if (elapsed := now - self.at) > 0:
            kept = 0.5 ** (elapsed / self.half_life)
            self.recent = self.recent * kept + self.held.weight * (1 - kept) * self.half_life / _LN_2
            self.tally.weight += self.held.weight * elapsed
            self.tally.leased += self.held.millicards / 1000 * elapsed
        self.at = now
