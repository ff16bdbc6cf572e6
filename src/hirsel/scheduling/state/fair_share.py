"""Fair share tracks what each user holds and has lately held. GPU is counted in thousandths of a card."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hirsel.model.jobs.spec import WHOLE_CARD_OFFERING
from hirsel.model.quotas import Quota
from hirsel.model.records import DeviceAssignment, Placement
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
    size = next((card.memory_bytes for card in node.record.cards if card.uuid == lease.card_uuid), 0)
    return max(1, round(1000 * lease.memory_bytes / size - 0.49)) if size else 1000


def excess(quota: Quota | None, held: Load, more: Load) -> str | None:
    """Name the part of the quota that `more` would exceed, if any."""
    if quota is None:
        return None
    limit = quota.millicards
    if limit is not None and more.millicards and held.millicards + more.millicards > limit:
        return f"{limit / 1000:g} GPU{'s' * (limit != 1000)}"
    for name, most in quota.offerings.items():
        if more.offerings[name] and held.offerings[name] + more.offerings[name] > most:
            return f"{most} of {name}"
    return None


@dataclass(slots=True)
class Tally:
    """Card-seconds that are not stored yet."""

    leased: float = 0.0
    idle: float = 0.0
    outside: float = 0.0
    weight: float = 0.0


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

    def weight(self, now: float) -> float:
        """Return the user's fair-share weight. The user with the lower weight goes first."""
        self.catch_up(now)
        return self.recent + self.held.weight * LOOK_AHEAD

    def take(self, load: Load, non_preemptible: bool, now: float, sign: int = 1) -> None:
        self.catch_up(now)
        self.held.add(load, sign)
        if non_preemptible:
            self.non_preemptible.add(load, sign)

    def catch_up(self, now: float) -> None:
        if (elapsed := now - self.at) > 0:
            kept = 0.5 ** (elapsed / self.half_life)
            self.recent = self.recent * kept + self.held.weight * (1 - kept) * self.half_life / _LN_2
            self.tally.weight += self.held.weight * elapsed
            self.tally.leased += self.held.millicards / 1000 * elapsed
        self.at = now
