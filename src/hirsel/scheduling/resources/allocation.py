"""The one record of resources that are set aside, whoever they are for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from hirsel.model.external_leases import ExternalLease
from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.records import DeviceAssignment, Job, Placement

Holder = TypeVar("Holder", Job, ExternalLease)
AllocationState = Literal["reserved", "preparing", "granted", "leased", "unknown"]
"""The states of an allocation.

- `reserved`: a backfill hold for a job that waits. It limits later jobs, but takes nothing in the ledger.
- `preparing`: a job holds it while its MIG instances are made. It is not stored.
- `granted`: a job's attempts run on it. It is stored as part of those attempts.
- `leased`: a guest, a pod or another outside holder has it. It is stored as an `ExternalLease`.
- `unknown`: ranks that the store does not know run on it. It is not stored, and no user is charged for it.
"""

CPUS_TO_A_CARD = 100
"""So many CPUs weigh as one card, which lets jobs with no GPU take turns too."""


@dataclass(slots=True)
class Load:
    """What an allocation counts for in fair share and against quotas."""

    millicards: int = 0
    millicpus: int = 0
    offerings: Counter[str] = field(default_factory=Counter)
    memory_bytes: int = 0

    @property
    def weight(self) -> float:
        return (self.millicards + self.millicpus / CPUS_TO_A_CARD) / 1000

    def add(self, other: Load, sign: int = 1) -> None:
        self.millicards += sign * other.millicards
        self.millicpus += sign * other.millicpus
        self.memory_bytes += sign * other.memory_bytes
        for name, count in other.offerings.items():
            self.offerings[name] += sign * count


@dataclass(slots=True, eq=False)
class Allocation(Generic[Holder]):
    """A set of placements, with a holder, a state, and an optional start and end."""

    id: int
    """Unique within its state. A grant has the ticket of its first attempt, and a lease has its own id.

    A hold has the last ticket given out before it was made, so grants with higher ids have passed it.
    """
    holder: Holder
    state: AllocationState
    places: Sequence[Placement]
    """One for each rank, or for each time that a lease takes its offering."""
    needs: ResourceRequest | None = None
    """The request that it was placed for. A grant without one takes no more tasks."""
    start: float | None = None
    """When it began. For a hold, this is the latest that its job will start, if that is known."""
    end: float | None = None
    """When the time limit and grace time of a grant's first attempt run out."""
    load: Load = field(default_factory=Load)
    preemptible: bool = False
    by_node: dict[str, list[Placement]] = field(init=False)

    tickets: set[int] = field(default_factory=set)
    """Granted: the attempts on it. An array's prefilled tasks follow one another on one grant."""
    backfilled: bool = False
    """Granted: it began while a job ahead of it had a hold."""
    awaited: set[str] = field(default_factory=set)
    """Preparing: the nodes that have yet to answer."""
    leaving: set[int] = field(default_factory=set)
    """Reserved: the grants that will have ended by its start, or that its job can evict."""
    evicted: bool = False
    """Reserved: jobs were evicted for it, so it stays its job's even if the queue's order changes."""
    keeps_cpus: bool = True
    """Reserved: with no known start, CPUs and RAM are held only once the cards are free, not to idle."""

    def __post_init__(self) -> None:
        self.by_node = {}
        for place in self.places:
            self.by_node.setdefault(place.node, []).append(place)

    @property
    def job(self: Allocation[Job]) -> int:
        return self.holder.id

    def devices_on(self, node: str) -> list[DeviceAssignment]:
        return [device for place in self.by_node[node] for device in place.leases]


JobAllocation = Allocation[Job]
AnyAllocation = Allocation[Job] | Allocation[ExternalLease]
