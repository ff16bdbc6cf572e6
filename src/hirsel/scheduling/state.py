"""The pool's working memory: nodes, unfinished jobs, and what has changed since it was last stored."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from sortedcontainers import SortedDict

from hirsel.model import indices
from hirsel.model.loans import Loan
from hirsel.model.messages import Order
from hirsel.model.offerings import Offering
from hirsel.model.records import Job, Node, Place, Task
from hirsel.model.spec import GpuRequest, Needs
from hirsel.scheduling.ledger import Holding, NodeLedger, Turn
from hirsel.scheduling.packer import Packer
from hirsel.scheduling.queue import Queue, turn_of
from hirsel.scheduling.reservation import Reservation
from hirsel.scheduling.rooms import Room


@dataclass(slots=True)
class Grant:
    """The places of one attempt. Short tasks of an array follow one another on the same grant."""

    id: int
    places: Sequence[Place]
    needs: Needs | None
    """What it was placed for; `None` if it takes no more tasks."""
    tickets: set[int] = field(default_factory=set)


@dataclass(slots=True)
class Preparation:
    """Places that are held for a job's next task while their MIG instances are made. It is not stored."""

    id: int
    job: int
    needs: Needs
    places: Sequence[Place]
    waiting: set[str]
    """The nodes that have yet to answer."""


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
    def wants_places(self) -> bool:
        if not self.preparing:
            return self.has_tasks_to_give
        return indices.count(self.job.fresh) + len(self.again or ()) > self.preparing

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
    loans: dict[int, Loan | None] = field(default_factory=dict)
    offerings: dict[str, Offering | None] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.jobs or self.tasks or self.nodes or self.loans or self.offerings)


@dataclass(slots=True)
class Term:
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
        self.offerings: dict[str, Offering] = {}
        """The named ones."""
        self.capped: set[str | None] = set()
        """Those whose cap a job waits for. What is left of it is kept for that job."""
        self.loans: dict[int, Loan] = {}
        self.preparations: dict[int, Preparation] = {}
        self.last_preparation = 0
        self.dependents: dict[int, set[int]] = {}
        self.queue = Queue()
        self.reservations: list[Reservation] = []
        self.over_since: dict[tuple[int, int, str], float] = {}
        """When a rank was first seen over its share, by ticket, rank and card."""
        self.last_ticket = last_ticket
        self.closing = False
        self.term = Term()
        self.unwired: set[int] = set()
        """The tickets of MPI attempts that can start once a DVM has wired them."""
        self.stirred = False
        """Something has happened that may let a job start."""
        self.changes = Changes()
        self.orders: list[tuple[str, Order]] = []

    def add_node(self, record: Node) -> NodeLedger:
        node = self.nodes[record.info.id] = NodeLedger(record, self._grant_of)
        return node

    def members(self) -> list[NodeLedger]:
        return self.packer.members()

    def candidates(self, needs: Needs) -> list[NodeLedger]:
        return self.packer.candidates(needs)

    def limited_rooms(self, turn: Turn) -> dict[str, Room]:
        """By node, where room is kept for jobs ahead."""
        nodes = {node for reservation in self.reservations for node in reservation.places}
        return {room.info.id: room for room in self.rooms_for(map(self.nodes.__getitem__, nodes), turn)}

    def rooms_for(self, nodes: Iterable[NodeLedger], turn: Turn) -> list[Room]:
        """What is free on these nodes, less what is kept for jobs ahead."""
        ahead = [reservation for reservation in self.reservations if reservation.turn < turn]
        rooms = []
        for node in nodes:
            room = node.room_now()
            for reservation in ahead:
                room = reservation.limit(node, room)
            rooms.append(room)
        return rooms

    def cap_left(self, gpu: GpuRequest | None) -> int | None:
        """How many more holders its offering allows, if that has a cap."""
        offering = self.offerings.get(gpu.offering) if gpu and gpu.offering else None
        if offering is None or offering.cap is None:
            return None
        used = sum(place.offering == offering.name for node in self.nodes.values() for place in node.places())
        return max(0, offering.cap - used)

    def tasks_on(self, node: NodeLedger) -> list[Task]:
        grants = {grant: holding.job for (grant, _), holding in node.holdings.items()}
        tickets = [ticket for grant, job in grants.items() for ticket in self.jobs[job].grants[grant].tickets]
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
        self.stirred = True

    def open_grant(self, entry: OpenJob, grant: Grant) -> None:
        entry.grants[grant.id] = grant
        for rank, place in enumerate(grant.places):
            self.nodes[place.node].hold(grant.id, rank, Holding(entry.job.id, turn_of(entry.job), place))

    def track(self, entry: OpenJob, task: Task) -> None:
        attempt = task.attempt
        entry.live[task.index] = self.tickets[attempt.ticket] = task
        entry.grants[attempt.grant].tickets.add(attempt.ticket)

    def untrack(self, entry: OpenJob, task: Task) -> None:
        """Forget an attempt whose ranks are all gone, and free its places unless others follow it."""
        attempt = task.attempt
        del entry.live[task.index], self.tickets[attempt.ticket]
        grant = entry.grants[attempt.grant]
        grant.tickets.remove(attempt.ticket)
        if not grant.tickets:
            del entry.grants[grant.id]
            for rank, place in enumerate(grant.places):
                self.nodes[place.node].release(grant.id, rank)
        for key in [key for key in self.over_since if key[0] == attempt.ticket]:
            del self.over_since[key]
        if attempt.warnings:  # it was charged for memory that it did not hold
            for place in grant.places:
                self.nodes[place.node].forget_sums()

    def _grant_of(self, ticket: int) -> int | None:
        task = self.tickets.get(ticket)
        return task.attempt.grant if task else None
