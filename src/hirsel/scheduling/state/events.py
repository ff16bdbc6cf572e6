"""These events are the only way to change the scheduler's state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import dataclass_transform

from hirsel.model.external_leases import ExternalLease, HolderKind
from hirsel.model.jobs.job_ids import Ref
from hirsel.model.jobs.spec import AutoShare, JobSpec
from hirsel.model.messages import Hello, Reading, Report
from hirsel.model.offerings import Offering
from hirsel.model.pods import PodUse
from hirsel.model.quotas import Quota
from hirsel.model.records import Job, Maintenance, State, Task, Wiring
from hirsel.model.reservations import Allowance, Reservation
from hirsel.model.users import UserRecord
from hirsel.scheduling.resources.unknown_attempts import UnknownAttempt


@dataclass_transform(field_specifiers=(field,))
class Event:
    """Something that has happened to the pool. Each subclass is made a dataclass."""

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        dataclass(kw_only=kw_only)(cls)


class Submitted(Event):
    id: int
    user: str
    spec: JobSpec
    outcomes: Mapping[int, State] = field(default_factory=dict)
    """The outcomes of those dependencies that have ended."""
    held: bool = False
    states: Mapping[Ref, State] = field(default_factory=dict)
    """The states of the jobs and tasks that its conditions name."""
    auto: AutoShare | None = None
    """What it runs and what it sweeps over, if it asks for `--gpu auto`."""


class Cancelled(Event):
    job: int
    index: int | None = None
    reason: str = "cancelled"
    grace: float | None = None
    binding: bool = False
    """An administrator has cancelled another user's job, so that user may not retry it."""
    only_queued: bool = False
    """The tasks that have started go on."""


class Held(Event):
    """A job or one task of it is to be held, or if `held` is false, resumed."""

    job: int
    held: bool
    by_admin: bool = True
    binding: bool = False
    """An administrator holds another user's job, so that user may not resume it."""
    index: int | None = None


class Updated(Event):
    job: Job
    spec: JobSpec
    by_admin: bool = True
    binding: Sequence[str] = ()
    """The options that an administrator has set on another user's job."""
    auto: AutoShare | None = None
    states: Mapping[Ref, State] | None = None
    """If it replaces what the job waits for, the states of the jobs and tasks that its conditions name."""


class Retried(Event):
    job: Job
    tasks: Sequence[Task]
    """Finished tasks to run again."""
    skipped: Sequence[int] | None = ()
    """Tasks to run that were cancelled before they had a record; `None` for all of them."""
    outcomes: Mapping[int, State] = field(default_factory=dict)
    by_admin: bool = True
    states: Mapping[Ref, State] = field(default_factory=dict)


class Requeued(Event):
    """A job's tasks, or one of them, are to stop if they run, and to start again."""

    job: int
    index: int | None = None
    reason: str = "it was requeued"
    ended: Retried | None = None
    """Those of them that have ended."""
    hold: Held | None = None


class Joined(Event):
    hello: Hello
    freeze_after: float = 300.0
    unknown: Sequence[UnknownAttempt] = ()
    """The node's attempts that the store has no record of."""
    history: Sequence[Report] = ()
    """Its earlier reports, if the store may have missed some."""
    leases: Sequence[ExternalLease] = ()
    """Its own copies of the leases that the store may have missed."""
    has_no_other_leases: bool = False


class UnknownEnded(Event):
    """An administrator wants a node's unknown attempts stopped."""

    node: str
    reason: str
    grace: float | None = None


class RestoredResumed(Event):
    """An administrator lets the jobs start that a restore held."""


class Reported(Event):
    """A node's agent has sent reports on ranks, or a reading of its cards."""

    node: str
    reports: Sequence[Report | Reading]


class Left(Event):
    """The link to a node broke."""

    node: str
    silent_for: float = 0.0


class Drained(Event):
    """A node is to be drained, now or at a planned time, or if `draining` is false, resumed."""

    node: str
    draining: bool
    maintenance: Maintenance = Maintenance()


class Reserved(Event):
    """Cards are to be booked. The reservation has none yet."""

    reservation: Reservation
    allowance: Allowance | None = None


class Unreserved(Event):
    reservation: int


class DeclaredDead(Event):
    """An administrator declares that a lost node runs nothing."""

    node: str


class Removed(Event):
    node: str


class Ticked(Event):
    """About a second has passed."""

    elapsed: float | None
    """Seconds that the controller has been listening since the last tick; `None` after a pause."""


class Closing(Event):
    """The pool is going down: start nothing more."""


class Paused(Event):
    """Start nothing, and refuse nothing, since the nodes to come are not known. `None` ends the pause."""

    reason: str | None


class DeadlineSet(Event):
    """The nodes will be taken away, as at the end of an allocation."""

    ends_at: float | None


class AllocationEnded(Event):
    """The nodes have been taken away, and nothing runs on them any more."""


class Wired(Event):
    """A DVM has placeholders for every rank of the attempt."""

    ticket: int
    wiring: Wiring


class Unwirable(Event):
    """No DVM could wire the attempt's ranks."""

    ticket: int
    problem: str


class Offered(Event):
    """An administrator has defined a named offering, or with `None` removed it."""

    name: str
    offering: Offering | None


class LeaseRequested(Event, kw_only=True):
    """A holder that is not a job asks for slices. It gets them now, or is refused."""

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
    wanted: int | None = None
    """How many such leases Kubernetes wants in all."""


class LeaseReleased(Event):
    loan: int


class LeaseSplit(Event):
    """One vGPU of a lease becomes the lease `id`, so that it can be released alone."""

    loan: int
    uuid: str
    id: int


class Remade(Event):
    """A guest's definition has lost a lease's devices, which are to be put back."""

    loan: int


class QuotaSet(Event):
    """An administrator has set a user's quota, or with `None` removed it."""

    user: str
    quota: Quota | None


class UsersChanged(Event):
    """Users have been suspended or resumed, or their accounts or groups have changed."""

    records: Sequence[UserRecord]


class PodsSeen(Event):
    """A node's device plugin has said what its pods hold."""

    node: str
    uses: Sequence[PodUse]


class Tallied(Event):
    """The users' usage is to be stored now."""
