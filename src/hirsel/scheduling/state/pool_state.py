"""The pool's working memory: nodes, unfinished jobs, and what has changed since it was last stored."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from sortedcontainers import SortedDict

from hirsel.model.external_leases import ExternalLease
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.spec import GpuRequest, ResourceRequest
from hirsel.model.messages import Order
from hirsel.model.offerings import Offering
from hirsel.model.quotas import DEFAULT_USER, Policy, Quota
from hirsel.model.records import Job, Node, Placement, Task
from hirsel.scheduling.placement.packer import Packer
from hirsel.scheduling.resources.capacity import Capacity
from hirsel.scheduling.resources.feasibility import candidates, members
from hirsel.scheduling.resources.ledger import Holding, NodeLedger
from hirsel.scheduling.state.backfill_hold import BackfillHold, limited_capacities
from hirsel.scheduling.state.counters import Totals
from hirsel.scheduling.state.fair_share import Load, Tally, User, load_of
from hirsel.scheduling.state.queue import Queue
from hirsel.scheduling.state.short_jobs import ShortJobHistory


@dataclass(slots=True)
class Grant:
    """The places of one attempt. Short tasks of an array, or short jobs, follow one another on one grant."""

    id: int
    job: int
    """Whose turn it is on them."""
    places: Sequence[Placement]
    needs: ResourceRequest | None
    """What it was placed for; `None` if it takes no more tasks."""
    opened_at: float
    passing: bool = False
    """It began while room was kept for a job ahead of it."""
    tickets: set[int] = field(default_factory=set)
    load: Load = field(default_factory=Load)


@dataclass(slots=True)
class Preparation:
    """Places that are held for a job's next task while their MIG instances are made. It is not stored."""

    id: int
    job: int
    needs: ResourceRequest
    places: Sequence[Placement]
    waiting: set[str]
    """The nodes that have yet to answer."""
    user: str
    load: Load
    non_preemptible: bool


@dataclass(slots=True)
class OpenJob:
    job: Job
    live: dict[int, Task] = field(default_factory=dict)
    """Tasks with an attempt under way, by index."""
    again: SortedDict[int, Task] | None = None
    """Queued tasks that have a record, by index."""
    grants: dict[int, Grant] = field(default_factory=dict)
    pace: float | None = None
    """How long its last task took."""
    preparing: int = 0

    @property
    def has_tasks_to_give(self) -> bool:
        return bool(self.job.fresh or self.again)

    @property
    def unplaced(self) -> int:
        """Its queued tasks for which no places are being prepared."""
        return array_indices.count(self.job.fresh) + len(self.again or ()) - self.preparing

    @property
    def wants_places(self) -> bool:
        return self.unplaced > 0 if self.preparing else self.has_tasks_to_give

    @property
    def throttled(self) -> bool:
        limit = self.job.spec.max_parallel
        return limit is not None and len(self.grants) + self.preparing >= limit

    def queue_again(self, task: Task) -> None:
        if self.again is None:
            self.again = SortedDict()
        self.again[task.index] = task


@dataclass(slots=True)
class Changes:
    jobs: dict[int, Job] = field(default_factory=dict)
    tasks: dict[tuple[int, int], Task] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    loans: dict[int, ExternalLease | None] = field(default_factory=dict)
    offerings: dict[str, Offering | None] = field(default_factory=dict)
    quotas: dict[str, Quota | None] = field(default_factory=dict)
    usage: list[tuple[int, str, Tally]] = field(default_factory=list)
    """To be added to a user's hour."""

    def __bool__(self) -> bool:
        return bool(
            self.jobs or self.tasks or self.nodes or self.loans or self.offerings or self.quotas or self.usage
        )


@dataclass(slots=True)
class PoolDeadline:
    """How long the pool has its nodes. It is not stored, since each controller finds it out anew."""

    paused: str | None = None
    ends_at: float | None = None
    longest_grace: float = math.inf


class PoolState:
    def __init__(self, last_ticket: int) -> None:
        self.now = 0.0
        self.nodes: dict[str, NodeLedger] = {}
        self.packer = Packer(self.nodes)
        self.jobs: dict[int, OpenJob] = {}
        self.tickets: dict[int, Task] = {}
        self.grants: dict[int, Grant] = {}
        self.streaks = ShortJobHistory()
        self.offerings: dict[str, Offering] = {}
        """The named ones."""
        self.capped: set[str | None] = set()
        """Those whose cap a job waits for. What is left of it is kept for that job."""
        self.quota_blocked: dict[tuple[str, ResourceRequest], str] = {}
        """The part of a user's quota that their jobs with these needs wait for."""
        self.beyond: set[tuple[str, ResourceRequest]] = set()
        """Preemptible needs that were found, once placed, to pass their user's quota."""
        self.head_job: int | None = None
        """The first job that room is kept for. It yields to no later one, however short."""
        self.policy = Policy()
        self.quotas: dict[str, Quota] = {}
        self.users: dict[str, User] = {}
        self.tallied_at = 0.0
        self.read_at: dict[str, float] = {}
        """By node."""
        self.busy_at: dict[int, float] = {}
        """By ticket: when any of its slices was last seen in use."""
        self.idle_since: dict[str, dict[tuple[str, str], float]] = {}
        """By node, and then by holder and slice: since when it has not been seen in use."""
        self.totals = Totals()
        self.preemptible: dict[int, int] = {}
        """The job of each grant that may be evicted."""
        self.imagined: dict[str, tuple[Capacity, dict[object, Capacity]]] = {}
        """By node: its room now, and the rooms that have been worked out from that."""
        self.loans: dict[int, ExternalLease] = {}
        self.preparations: dict[int, Preparation] = {}
        self.last_preparation = 0
        self.dependents: dict[int, set[int]] = {}
        self.queue = Queue()
        self.reservations: list[BackfillHold] = []
        self.over_since: dict[tuple[int, int, str], float] = {}
        """When a rank was first seen over its share, by ticket, rank and card."""
        self.unattributed_since: dict[tuple[int, str], float] = {}
        """When an attempt's use of a share first could not be measured, by ticket and card."""
        self.last_ticket = last_ticket
        self.closing = False
        self.term = PoolDeadline()
        self.unwired: set[int] = set()
        """The tickets of MPI attempts that can start once a DVM has wired them."""
        self.needs_pass = False
        """Something has happened that may let a job start."""
        self.changes = Changes()
        self.orders: list[tuple[str, Order]] = []

    def add_node(self, record: Node) -> NodeLedger:
        node = self.nodes[record.info.id] = NodeLedger(record, self._grant_of, lambda: self.now)
        return node

    def members(self) -> list[NodeLedger]:
        return members(self.nodes)

    def candidates(self, needs: ResourceRequest) -> list[NodeLedger]:
        return candidates(self.nodes, needs)

    def capacities_for(self, nodes: Iterable[NodeLedger]) -> list[Capacity]:
        """What is free on these nodes, less what is kept for the jobs that wait."""
        limited = limited_capacities(self.nodes, self.reservations)
        return [limited.get(node.id) or node.free() for node in nodes]

    def user(self, name: str) -> User:
        if name not in self.users:
            self.users[name] = User(self.policy.half_life, self.now)
        return self.users[name]

    def quota_of(self, user: str) -> Quota | None:
        return self.quotas.get(user) or self.quotas.get(DEFAULT_USER)

    def cap_left(self, gpu: GpuRequest | None) -> int | None:
        """How many more holders its offering allows, if that has a cap."""
        offering = self.offerings.get(gpu.offering) if gpu and gpu.offering else None
        if offering is None or offering.cap is None:
            return None
        used = sum(place.offering == offering.name for node in self.nodes.values() for place in node.places())
        return max(0, offering.cap - used)

    def tasks_on(self, node: NodeLedger) -> list[Task]:
        tickets = {ticket for grant, _ in node.holdings for ticket in self.grants[grant].tickets}
        return [self.tickets[ticket] for ticket in sorted(tickets)]

    def order(self, node: str, order: Order) -> None:
        """Send an order now. One for a lost node is made anew from the records when it returns."""
        if self.nodes[node].keeper is not None:
            self.orders.append((node, order))

    def save_task(self, task: Task) -> None:
        self.changes.tasks[task.job, task.index] = task

    def save_node(self, node: NodeLedger) -> None:
        self.changes.nodes[node.id] = node.record

    def save_job(self, entry: OpenJob) -> None:
        self.changes.jobs[entry.job.id] = entry.job
        self.line_up(entry)

    def line_up(self, entry: OpenJob) -> None:
        job = entry.job
        if entry.has_tasks_to_give and not job.held and not job.awaiting:
            self.queue.put(job)
        else:
            self.queue.discard(job.id)
        self.needs_pass = True

    def open_grant(self, entry: OpenJob, grant: Grant) -> None:
        self.grants[grant.id] = grant
        grant.load = load_of(self.nodes, grant.places)
        self.charge(entry.job, grant, 1)
        for rank, place in enumerate(grant.places):
            self.nodes[place.node].hold(grant.id, rank, Holding(entry.job.id, place))

    def charge(self, job: Job, grant: Grant, sign: int) -> None:
        self.user(job.user).take(grant.load, not job.spec.preemptible, self.now, sign)
        self.preemptible.pop(grant.id, None)
        if job.spec.preemptible and sign > 0:
            self.preemptible[grant.id] = job.id

    def track(self, entry: OpenJob, task: Task) -> None:
        attempt = task.attempt
        entry.live[task.index] = self.tickets[attempt.ticket] = task
        grant = entry.grants[attempt.grant] = self.grants[attempt.grant]
        grant.tickets.add(attempt.ticket)

    def untrack(self, entry: OpenJob, task: Task) -> None:
        """Forget an attempt whose ranks are all gone, and free its places unless others follow it."""
        attempt = task.attempt
        del entry.live[task.index], self.tickets[attempt.ticket]
        grant = entry.grants[attempt.grant]
        grant.tickets.remove(attempt.ticket)
        if not grant.tickets:
            del entry.grants[grant.id], self.grants[grant.id]
            self.charge(entry.job, grant, -1)
            for rank, place in enumerate(grant.places):
                self.nodes[place.node].release(grant.id, rank)
        elif entry.job.spec.array is None:
            del entry.grants[grant.id]
            if grant.job == entry.job.id:
                self._hand_on(grant, entry.job, self.jobs[self.tickets[min(grant.tickets)].job].job)
        self.busy_at.pop(attempt.ticket, None)
        for key in [key for key in self.over_since if key[0] == attempt.ticket]:
            del self.over_since[key]
        for share in [share for share in self.unattributed_since if share[0] == attempt.ticket]:
            del self.unattributed_since[share]
        if attempt.warnings:  # it was charged for memory that it did not hold
            for place in grant.places:
                self.nodes[place.node].invalidate()

    def _hand_on(self, grant: Grant, job: Job, heir: Job) -> None:
        """The room that is left stays as it was."""
        self.charge(job, grant, -1)
        self.charge(heir, grant, 1)
        grant.job, place = heir.id, grant.places[0]
        self.nodes[place.node].holdings[grant.id, 0] = Holding(heir.id, place)

    def _grant_of(self, ticket: int) -> int | None:
        task = self.tickets.get(ticket)
        return task.attempt.grant if task else None
