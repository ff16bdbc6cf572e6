"""The owner of every allocation that takes capacity."""

from __future__ import annotations

from collections.abc import Callable, Collection

from hirsel.model.external_leases import ExternalLease
from hirsel.model.records import Node
from hirsel.scheduling.resources.allocation import Allocation, JobAllocation
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.fair_share import User, load_of
from hirsel.scheduling.state.lease_usage import LeaseUsage


class PoolLedger:
    """Enters allocations on their nodes and charges them to their users, so the two always agree.

    It alone marks the pool dirty, which it does whenever an allocation or a node changes.
    """

    def __init__(self, user_named: Callable[[str], User], clock: Callable[[], float]) -> None:
        self._user_named, self._clock = user_named, clock
        self._grant_by_ticket: dict[int, int] = {}
        self._dirty = False
        self.nodes: dict[str, NodeLedger] = {}
        self.loans: dict[int, ExternalLease] = {}
        self.lease_usage = LeaseUsage(clock)
        self.preparations: dict[int, JobAllocation] = {}
        self.preemptible: dict[int, JobAllocation] = {}
        """The grants that may be evicted."""

    def take_dirty(self) -> bool:
        """Return whether anything has changed since the last call."""
        dirty, self._dirty = self._dirty, False
        return dirty

    def add_node(self, record: Node) -> NodeLedger:
        node = self.nodes[record.info.id] = NodeLedger(record, self._grant_by_ticket.get, self._clock)
        node.watchers.append(self._mark_dirty)
        return node

    def add(self, allocation: JobAllocation) -> None:
        allocation.load = load_of(self.nodes, allocation.places)
        self._charge(allocation)
        if allocation.state == "preparing":
            self.preparations[allocation.id] = allocation
        for node in allocation.by_node:
            self.nodes[node].add(allocation)

    def remove(self, allocation: JobAllocation) -> None:
        self._refund(allocation)
        if allocation.state == "preparing":
            del self.preparations[allocation.id]
        for node in allocation.by_node:
            self.nodes[node].remove(allocation)

    def update(self, grant: JobAllocation) -> None:
        """Bring a grant into line with its job's new time limit, and with whether that is preemptible."""
        self._refund(grant)
        self._charge(grant)
        self.forget_ends(grant)

    def forget_ends(self, grant: JobAllocation) -> None:
        """Note that the grant may now end at another time."""
        for node in grant.by_node:
            self.nodes[node].ends = None

    def attach(self, grant: JobAllocation, ticket: int) -> None:
        grant.tickets.add(ticket)
        self._grant_by_ticket[ticket] = grant.id
        self.forget_ends(grant)

    def detach(self, grant: JobAllocation, ticket: int) -> None:
        """Take an attempt off its grant, and free the grant unless prefilled tasks follow."""
        grant.tickets.remove(ticket)
        del self._grant_by_ticket[ticket]
        self.forget_ends(grant)
        self._mark_dirty()
        if not grant.tickets:
            self.remove(grant)

    def stop_awaiting(self, node: str, preparations: Collection[int]) -> None:
        """Note that a node has answered these preparations, or never will."""
        for preparation in filter(None, map(self.preparations.get, preparations)):
            preparation.awaited.discard(node)
            self._mark_dirty()

    def put_lease(self, lease: ExternalLease) -> None:
        self.loans[lease.id] = lease
        self.nodes[lease.node].add(_allocation_of(lease))
        self.lease_usage.charge(self.nodes[lease.node], lease)

    def remove_lease(self, lease: ExternalLease) -> None:
        del self.loans[lease.id]
        self.nodes[lease.node].remove(_allocation_of(lease))
        self.lease_usage.refund(lease)

    def _charge(self, allocation: JobAllocation) -> None:
        job = allocation.holder
        allocation.preemptible = job.spec.preemptible
        if allocation.start is not None:
            limit = job.spec.time_limit
            allocation.end = allocation.start + limit + job.spec.grace if limit else None
        self._user_named(job.user).take(allocation.load, not allocation.preemptible, self._clock())
        if allocation.preemptible and allocation.state == "granted":
            self.preemptible[allocation.id] = allocation

    def _refund(self, allocation: JobAllocation) -> None:
        user = self._user_named(allocation.holder.user)
        user.take(allocation.load, not allocation.preemptible, self._clock(), -1)
        if allocation.state == "granted":
            self.preemptible.pop(allocation.id, None)

    def _mark_dirty(self) -> None:
        self._dirty = True


def _allocation_of(lease: ExternalLease) -> Allocation[ExternalLease]:
    return Allocation(lease.id, lease, "leased", lease.places, start=lease.made_at)
