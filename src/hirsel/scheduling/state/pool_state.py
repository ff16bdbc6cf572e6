"""The scheduler's memory holds the nodes, the unfinished jobs, and the changes that are not yet stored."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, Protocol

from sortedcontainers import SortedDict

from hirsel.model.external_leases import ExternalLease
from hirsel.model.jobs.job_ids import Ref
from hirsel.model.jobs.spec import Condition, GpuRequest, ResourceRequest
from hirsel.model.messages import Order
from hirsel.model.offerings import Offering
from hirsel.model.programs import Program
from hirsel.model.quotas import DEFAULT_USER, Policy, Quota
from hirsel.model.records import Job, Node, State, Task
from hirsel.model.reservations import Reservation
from hirsel.model.users import UserRecord
from hirsel.scheduling.placement.packer import Packer
from hirsel.scheduling.resources.allocation import JobAllocation
from hirsel.scheduling.resources.feasibility import candidates, members
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.calendar import Calendar
from hirsel.scheduling.state.counters import Totals
from hirsel.scheduling.state.fair_share import Tally, User
from hirsel.scheduling.state.plan import Plan
from hirsel.scheduling.state.pool_ledger import PoolLedger
from hirsel.scheduling.state.programs import NextShare, Programs, SweepRuns
from hirsel.scheduling.state.queue import Queue
from hirsel.scheduling.state.roster import Roster

_LOOK_AHEAD = 16
"""So many of an array's queued tasks are searched for one that has not just failed on a node."""


@dataclass(slots=True)
class NodeHistory:
    """How one job has fared on each node. It is not stored."""

    avoided_until: dict[str, float] = field(default_factory=dict)
    failures: Counter[str] = field(default_factory=Counter)
    """How many of its tasks failed there soon after they started."""
    proven: set[str] = field(default_factory=set)
    """The nodes where a task of it has succeeded."""


@dataclass(slots=True)
class OpenJob:
    """An unfinished job, with the tasks and allocations that the scheduler keeps in memory."""

    job: Job
    live: dict[int, Task] = field(default_factory=dict)
    """Tasks with an attempt under way, by index."""
    again: SortedDict[int, Task] | None = None
    """Queued tasks that have a record, by index."""
    held: dict[int, Task] = field(default_factory=dict)
    """Queued tasks that are held one by one or wait for other tasks, by index. They are not in `again`."""
    grants: dict[int, JobAllocation] = field(default_factory=dict)
    pace: float | None = None
    """How many seconds its last task took, which decides how many to prefill."""
    preparing: int = 0
    node_history: NodeHistory | None = None
    next_share: NextShare | None = None
    sweep_runs: SweepRuns | None = None

    @property
    def has_tasks_to_give(self) -> bool:
        return bool(self.job.fresh or self.again)

    @property
    def unplaced(self) -> int:
        """Count the queued tasks for which no allocation is being prepared."""
        return self.job.unfinished - len(self.live) - len(self.held) - self.preparing

    @property
    def wants_places(self) -> bool:
        return self.unplaced > 0 if self.preparing else self.has_tasks_to_give

    @property
    def throttled(self) -> bool:
        limit = self.job.spec.max_parallel
        return limit is not None and len(self.grants) + self.preparing >= limit

    @property
    def can_start_more(self) -> bool:
        return self.wants_places and not self.throttled and not self.awaits_resizing

    @property
    def awaits_resizing(self) -> bool:
        """With `--gpu auto`, say whether no queued task is left for which the present request is right."""
        if (share := self.next_share) is None:
            return False
        if share.large_task is not None:
            return bool(self.preparing) or share.large_task not in (self.again or ())
        if self.job.fresh and not self._holds_back_fresh(share):
            return False
        return all(x.least_gpu_bytes > share.usual_bytes for x in self.first_again())

    def _holds_back_fresh(self, share: NextShare) -> bool:
        return bool(self.job.fresh) and self.job.fresh[0][0] + self.preparing >= share.fresh_below

    def first_again(self) -> list[Task]:
        return list(islice(self.again.values(), _LOOK_AHEAD)) if self.again else []

    def queue_again(self, task: Task) -> None:
        if task.unmet or task.index in self.job.held_tasks:
            self.held[task.index] = task
            return
        if self.again is None:
            self.again = SortedDict()
        self.again[task.index] = task

    def take_again(self, node: str) -> Task | None:
        """Take the queued task with a record that is to run on this node, or none if a fresh one is."""
        if not self.again:
            return None
        if share := self.next_share:
            if share.large_task is not None:
                return self.again.pop(share.large_task)
            usual = [x.index for x in self.first_again() if x.least_gpu_bytes <= share.usual_bytes]
            if len(usual) < min(len(self.again), _LOOK_AHEAD) or self._holds_back_fresh(share):
                return self.again.pop(usual[0]) if usual else None
        for index, task in islice(self.again.items(), _LOOK_AHEAD if len(self.job.nodes) > 1 else 0):
            last = task.attempt if task.failures and task.attempts else None
            if node not in task.refusals and not (
                last and last.ranks[last.failed_rank or 0].place.node == node
            ):
                return self.again.pop(index)
        return None if self.job.fresh and len(self.job.nodes) > 1 else self.again.popitem(0)[1]


class Notice(NamedTuple):
    """An event that a job's owner has asked to be told of."""

    job: Job
    event: str
    task: Task | None = None
    reason: str = ""


@dataclass
class Changes:
    """The records that the controller must store before it sends any order. `None` deletes one."""

    jobs: dict[int, Job] = field(default_factory=dict)
    tasks: dict[tuple[int, int], Task] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    loans: dict[int, ExternalLease | None] = field(default_factory=dict)
    offerings: dict[str, Offering | None] = field(default_factory=dict)
    quotas: dict[str, Quota | None] = field(default_factory=dict)
    users: dict[str, UserRecord] = field(default_factory=dict)
    reservations: dict[int, Reservation | None] = field(default_factory=dict)
    programs: dict[str, Program | None] = field(default_factory=dict)
    usage: list[tuple[int, str, Tally]] = field(default_factory=list)
    """Usage to add to the store, by hour and user."""
    notices: list[Notice] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass(slots=True)
class PoolDeadline:
    """When the pool loses its nodes. This is not stored, since each controller finds it out anew."""

    paused: str | None = None
    ends_at: float | None = None
    longest_grace: float = math.inf


@dataclass(slots=True)
class UsageWatch:
    """What the readings have shown of running attempts. It is not stored."""

    read_at: dict[str, float] = field(default_factory=dict)
    """By node."""
    idle_since: dict[str, dict[tuple[str, str], float]] = field(default_factory=dict)
    """By node, and then by holder and slice: since when it has not been seen in use."""
    busy_at: dict[int, float] = field(default_factory=dict)
    """By ticket: when any of its slices was last seen in use."""
    suspect_since: dict[int, dict[str, float]] = field(default_factory=dict)
    """By ticket and subject: since when a rank has been over its share, or a share could not be measured."""
    tallied_at: float = 0.0


class PoolView(Protocol):
    """The part of `PoolState` that views may read. The type checker refuses changes to these members."""

    @property
    def now(self) -> float: ...
    @property
    def nodes(self) -> Mapping[str, NodeLedger]: ...
    @property
    def jobs(self) -> Mapping[int, OpenJob]: ...
    @property
    def tickets(self) -> Mapping[int, Task]: ...
    @property
    def offerings(self) -> Mapping[str, Offering]: ...
    @property
    def policy(self) -> Policy: ...
    @property
    def calendar(self) -> Calendar: ...
    @property
    def plan(self) -> Plan: ...
    @property
    def term(self) -> PoolDeadline: ...
    @property
    def usage(self) -> UsageWatch: ...
    @property
    def totals(self) -> Totals: ...
    def members(self) -> list[NodeLedger]: ...
    def cap_left(self, gpu: GpuRequest | None) -> int | None: ...


class PoolState:
    """All that the scheduler remembers. Each part has one owner, named below, and the rest only read it."""

    def __init__(self, last_ticket: int) -> None:
        self.now = 0.0
        # The ledger owns allocations. Its nodes and leases are read so often that they have short names.
        self.ledger = PoolLedger(self.user, lambda: self.now)
        self.nodes: Mapping[str, NodeLedger] = self.ledger.nodes
        self.loans: Mapping[int, ExternalLease] = self.ledger.loans
        self.users: dict[str, User] = {}
        # `lifecycle` owns the unfinished jobs, and what readings show of them.
        self.jobs: dict[int, OpenJob] = {}
        self.tickets: dict[int, Task] = {}
        self.dependents: dict[int, set[int]] = {}
        self.watchers: dict[Ref, set[Ref]] = {}
        """By job or task, the jobs and tasks that have had a condition on it."""
        self.watched_jobs: set[int] = set()
        self.watched_changes: deque[tuple[Ref, State]] = deque()
        """What has become of watched jobs and their tasks during this event."""
        self.ended_scripts: set[int] = set()
        """The tickets of batch jobs on several nodes that the store does not know, whose script has ended."""
        self.queue = Queue()
        self.avoidances: list[tuple[float, int, str]] = []
        """A heap of when each job stops avoiding each node."""
        self.calendar = Calendar()
        self.usage = UsageWatch()
        self.programs = Programs()
        self.totals = Totals()
        # `dispatch` owns the result of the last pass, the ids that it gives out, and the pool's deadline.
        self.plan = Plan()
        self.packer = Packer(self.nodes)
        self.last_ticket, self.last_preparation = last_ticket, 0
        self.closing = False
        self.term = PoolDeadline()
        # `policy` owns what administrators set.
        self.policy = Policy()
        self.quotas: dict[str, Quota] = {}
        self.roster = Roster(self.user)
        self.offerings: dict[str, Offering] = {}
        """The offerings that an administrator has named."""
        # Any handler adds to the outboxes, and `SchedulerCore` empties them.
        self.changes = Changes()
        self.orders: list[tuple[str, Order]] = []
        self.unwired: set[int] = set()
        """The tickets of MPI attempts that can start once a DVM has wired them."""

    def members(self) -> list[NodeLedger]:
        return members(self.nodes)

    def candidates(self, needs: ResourceRequest) -> list[NodeLedger]:
        return candidates(self.nodes, needs)

    def user(self, name: str) -> User:
        if name not in self.users:
            self.users[name] = User(self.policy.half_life, self.now)
        return self.users[name]

    def quota_of(self, user: str) -> Quota | None:
        return self.quotas.get(user) or self.quotas.get(DEFAULT_USER)

    def cap_left(self, gpu: GpuRequest | None) -> int | None:
        """Return how many more holders the request's offering allows, if it has a cap."""
        offering = self.offerings.get(gpu.offering) if gpu and gpu.offering else None
        if offering is None or offering.cap is None:
            return None
        used = sum(place.offering == offering.name for node in self.nodes.values() for place in node.places())
        return max(0, offering.cap - used)

    def tasks_on(self, node: NodeLedger) -> list[Task]:
        tickets = {ticket for grant in node.holdings.values() for ticket in grant.tickets}
        return [self.tickets[ticket] for ticket in sorted(tickets)]

    def order(self, node: str, order: Order) -> None:
        """Send an order now. One for a lost node is made anew from the records when it returns."""
        if self.nodes[node].keeper is not None:
            self.orders.append((node, order))

    def save_task(self, task: Task) -> None:
        self.changes.tasks[task.job, task.index] = task

    def save_node(self, node: NodeLedger) -> None:
        self.changes.nodes[node.id] = node.record
        node.invalidate()

    def save_job(self, entry: OpenJob) -> None:
        self.changes.jobs[entry.job.id] = entry.job
        if entry.job.spec.auto and entry.again:
            self.programs.due.add(entry.job.id)
        self.update_queue(entry)

    def watch(self, conditions: Iterable[Condition], watcher: Ref) -> None:
        for each in conditions:
            self.watchers.setdefault(Ref(each.job, each.task), set()).add(watcher)
            self.watched_jobs.add(each.job)

    def note_if_watched(self, job: int, index: int | None, reached: State) -> None:
        if job in self.watched_jobs:
            self.watched_changes.append((Ref(job, index), reached))

    def update_queue(self, entry: OpenJob) -> None:
        job = entry.job
        if job.user in self.roster.obstacles or self.calendar.defers(job, self.now):
            self.queue.discard(job.id)
        elif entry.has_tasks_to_give and not job.held and not job.restored and not job.waits_for_others:
            self.queue.put(job, running=bool(entry.grants))
        else:
            self.queue.discard(job.id)

    def track(self, entry: OpenJob, task: Task, grant: JobAllocation) -> None:
        entry.live[task.index] = self.tickets[task.attempt.ticket] = task
        entry.grants[grant.id] = grant
        self.ledger.attach(grant, task.attempt.ticket)

    def untrack(self, entry: OpenJob, task: Task) -> None:
        """Forget an attempt whose ranks are all gone, and free its grant unless prefilled tasks follow."""
        attempt = task.attempt
        del entry.live[task.index], self.tickets[attempt.ticket]
        grant = entry.grants[attempt.grant]
        self.ledger.detach(grant, attempt.ticket)
        if not grant.tickets:
            del entry.grants[grant.id]
        self.programs.steady_since.pop(attempt.ticket, None)
        self.usage.busy_at.pop(attempt.ticket, None)
        self.usage.suspect_since.pop(attempt.ticket, None)
        for node in grant.by_node if attempt.warnings else ():  # it was charged for memory beyond its share
            self.nodes[node].invalidate()


def holder_id(state: PoolView, allocation: JobAllocation) -> str:
    """Return the id of the job, or of the array's task that runs on the allocation now."""
    job, tickets = allocation.holder, allocation.tickets
    return f"{job.id}.{state.tickets[min(tickets)].index}" if tickets and job.spec.array else str(job.id)
