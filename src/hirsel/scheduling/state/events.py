"""Everything that can happen to a pool."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from hirsel.model.external_leases import HolderKind
from hirsel.model.jobs.spec import JobSpec
from hirsel.model.messages import Hello, Reading, Report
from hirsel.model.offerings import Offering
from hirsel.model.quotas import Quota
from hirsel.model.records import Job, State, Task, Wiring


@dataclass(slots=True)
class Submitted:
    id: int
    user: str
    spec: JobSpec
    outcomes: Mapping[int, State] = field(default_factory=dict)
    """How its dependencies ended, for those that have."""


@dataclass(slots=True)
class Cancelled:
    job: int
    index: int | None = None
    reason: str = "cancelled"
    grace: float | None = None


@dataclass(slots=True)
class Held:
    job: int
    held: bool


@dataclass(slots=True)
class Updated:
    job: Job
    spec: JobSpec
    by_admin: bool = True


@dataclass(slots=True)
class Retried:
    job: Job
    tasks: Sequence[Task]
    """Finished tasks to run again."""
    skipped: Sequence[int] | None = ()
    """Tasks to run that were cancelled before they had a record; `None` for all of them."""
    outcomes: Mapping[int, State] = field(default_factory=dict)


@dataclass(slots=True)
class Joined:
    hello: Hello
    freeze_after: float = 300.0


@dataclass(slots=True)
class Reported:
    node: str
    reports: Sequence[Report | Reading]


@dataclass(slots=True)
class Left:
    """The link to a node broke."""

    node: str


@dataclass(slots=True)
class Drained:
    node: str
    draining: bool


@dataclass(slots=True)
class DeclaredDead:
    node: str


@dataclass(slots=True)
class Removed:
    node: str


@dataclass(slots=True)
class Ticked:
    elapsed: float | None
    """Seconds that the controller has been listening since the last tick; `None` after a pause."""


@dataclass(slots=True)
class Closing:
    """The pool is going down: start nothing more."""

    grace: float | None = None


@dataclass(slots=True)
class Paused:
    """Start nothing, and refuse nothing, since the nodes to come are not known. `None` ends the pause."""

    reason: str | None


@dataclass(slots=True)
class DeadlineSet:
    """The nodes will be taken away, as at the end of an allocation."""

    ends_at: float | None


@dataclass(slots=True)
class AllocationEnded:
    """The nodes have been taken away, and nothing runs on them any more."""


@dataclass(slots=True)
class Wired:
    """A DVM has placeholders for every rank of the attempt."""

    ticket: int
    wiring: Wiring


@dataclass(slots=True)
class Unwirable:
    ticket: int
    problem: str


@dataclass(slots=True)
class Offered:
    """An administrator has defined a named offering, or with `None` removed it."""

    name: str
    offering: Offering | None


@dataclass(slots=True, kw_only=True)
class LeaseRequested:
    """Something other than a job asks for slices. It gets them now, or is refused."""

    id: int
    offering: str
    kind: HolderKind
    holder: str
    new_uuid: Callable[[], str]
    times: int = 1
    node: str | None = None
    guest: str | None = None
    uuid: str | None = None
    token: str | None = None


@dataclass(slots=True)
class LeaseReleased:
    loan: int


@dataclass(slots=True)
class Remade:
    """A guest's definition has lost a loan's devices, which are to be put back."""

    loan: int


@dataclass(slots=True)
class QuotaSet:
    """An administrator has set a user's quota, or with `None` removed it."""

    user: str
    quota: Quota | None


@dataclass(slots=True)
class Tallied:
    """The users' tallies are to be stored now."""


Event = (
    Submitted
    | Cancelled
    | Held
    | Updated
    | Retried
    | Joined
    | Reported
    | Left
    | Drained
    | DeclaredDead
    | Removed
    | Ticked
    | Closing
    | Paused
    | DeadlineSet
    | AllocationEnded
    | Wired
    | Unwirable
    | Offered
    | LeaseRequested
    | LeaseReleased
    | Remade
    | QuotaSet
    | Tallied
)
