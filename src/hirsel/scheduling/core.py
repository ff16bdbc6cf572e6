"""The pool's state machine. Its state changes only through `SchedulerCore.handle`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from hirsel.model.external_leases import ExternalLease
from hirsel.model.jobs.job_ids import Ref
from hirsel.model.messages import Order
from hirsel.model.offerings import Offering
from hirsel.model.programs import Program
from hirsel.model.quotas import Policy, Quota
from hirsel.model.records import Job, Node, Task
from hirsel.model.reservations import Reservation
from hirsel.model.users import UserRecord
from hirsel.scheduling.dispatch import explain, pool_deadline
from hirsel.scheduling.dispatch.blockers import Blockers
from hirsel.scheduling.dispatch.cycle import dispatch
from hirsel.scheduling.leases import acquire, transitions
from hirsel.scheduling.lifecycle import (
    adoption,
    auto_shares,
    avoidance,
    conditions,
    holding,
    idle_usage,
    job_requests,
    maintenance,
    rank_reports,
    requeuing,
    reservations,
    timers,
)
from hirsel.scheduling.lifecycle import nodes as membership
from hirsel.scheduling.policy import offerings, quotas
from hirsel.scheduling.resources.allocation import Allocation
from hirsel.scheduling.state import events
from hirsel.scheduling.state.pool_state import Changes, OpenJob, PoolState
from hirsel.scheduling.state.programs import Programs

_HANDLERS: dict[type, Callable[[PoolState, Any], None]] = {
    events.Submitted: job_requests.on_submitted,
    events.Cancelled: job_requests.on_cancelled,
    events.Held: holding.on_held,
    events.Requeued: requeuing.on_requeued,
    events.Updated: job_requests.on_updated,
    events.Retried: job_requests.on_retried,
    events.Joined: membership.on_joined,
    events.Reported: membership.on_reported,
    events.UnknownEnded: adoption.on_unknown_ended,
    events.RestoredResumed: adoption.on_restored_resumed,
    events.Left: membership.on_left,
    events.Drained: maintenance.on_drained,
    events.Reserved: reservations.on_reserved,
    events.Unreserved: reservations.on_unreserved,
    events.DeclaredDead: membership.on_declared_dead,
    events.Removed: membership.on_removed,
    events.Ticked: membership.on_ticked,
    events.Closing: pool_deadline.on_closing,
    events.Paused: pool_deadline.on_paused,
    events.DeadlineSet: pool_deadline.on_deadline_set,
    events.AllocationEnded: membership.on_allocation_ended,
    events.Wired: rank_reports.on_wired,
    events.Unwirable: rank_reports.on_unwirable,
    events.Offered: offerings.on_offered,
    events.LeaseRequested: acquire.on_lease_requested,
    events.LeaseReleased: transitions.on_lease_released,
    events.LeaseSplit: transitions.on_lease_split,
    events.Remade: transitions.on_remade,
    events.QuotaSet: quotas.on_quota_set,
    events.UsersChanged: job_requests.on_users_changed,
    events.PodsSeen: idle_usage.on_pods_seen,
    events.Tallied: idle_usage.on_tallied,
}
_ROUTINE = (events.Reported, events.Ticked, events.Wired, events.Unwirable, events.Tallied, events.PodsSeen)
"""These events bring on a pass only if they change the ledger. Every other event always does."""


class Team(NamedTuple):
    """The pool's policy, its quotas and its users' past usage, as they are at `now`."""

    policy: Policy = Policy()
    quotas: Iterable[Quota] = ()
    hours: Iterable[tuple[int, str, float]] = ()
    """The fair-share weight that each user gained in each past hour."""
    now: float = 0.0
    users: Iterable[UserRecord] = ()


class SchedulerCore:
    """The scheduler's entry point: an event goes in, and orders and changed records come out.

    It does no I/O and reads no clock, so the controller, the simulator and the tests all run the same code.
    """

    def __init__(
        self,
        nodes: Iterable[Node] = (),
        jobs: Iterable[Job] = (),
        tasks: Iterable[Task] = (),
        last_ticket: int = 0,
        loans: Iterable[ExternalLease] = (),
        offerings: Iterable[Offering] = (),
        team: Team | None = None,
        previous: PoolState | None = None,
        booked: Iterable[Reservation] = (),
        programs: Iterable[Program] = (),
    ) -> None:
        """Load the stored nodes, and the unfinished jobs and tasks. Every node starts out lost.

        When the controller reloads its store, `previous` supplies the parts that are never stored.
        """
        state = self.state = PoolState(last_ticket)
        self._reasons: explain.ReasonCache = {}
        self._blockers: explain.BlockerCache = {}
        if previous:
            state.closing, state.term, state.totals = previous.closing, previous.term, previous.totals
        state.policy, quotas, hours, state.now, users = team or Team()
        for record in users:
            state.roster.put(record)
        state.quotas, state.usage.tallied_at = {quota.user: quota for quota in quotas}, state.now
        for hour, user, weight in hours:
            age = max(0, state.now - (hour + 1) * 3600)
            state.user(user).recent += weight * 0.5 ** (age / state.policy.half_life)
        for node in nodes:
            state.ledger.add_node(node)
            if node.maintenance:
                state.calendar.set_maintenance(node.info.id, node.maintenance)
        state.calendar.put(*booked)
        for external in loans:
            state.ledger.put_lease(external)
        state.offerings = {offering.name: offering for offering in offerings}
        state.programs = Programs(programs)
        for job in jobs:
            state.jobs[job.id] = OpenJob(job)
            for other in job.awaiting:
                state.dependents.setdefault(other, set()).add(job.id)
            state.watch(job.unmet, Ref(job.id))
        owners: dict[int, int] = {}
        for task in sorted(tasks, key=lambda task: task.attempt.ticket if task.under_way else 0):
            entry = state.jobs[task.job]
            if not task.under_way:
                entry.queue_again(task)
                state.watch(task.unmet, Ref(task.job, task.index))
                continue
            attempt = task.attempt
            if owners.setdefault(attempt.grant, task.job) != task.job:
                # An earlier release queued separate jobs on one grant. Each now holds the placements itself,
                # which counts them more than once until the keeper has run or returned those jobs.
                attempt.grant = attempt.ticket
            if (grant := entry.grants.get(attempt.grant)) is None:
                places, since = [rank.place for rank in attempt.ranks], attempt.started_at or state.now
                grant = Allocation(attempt.grant, entry.job, "granted", places, start=since)
                state.ledger.add(grant)
            state.track(entry, task, grant)
        for entry in state.jobs.values():
            state.update_queue(entry)
            avoidance.resume(state, entry)
            auto_shares.update_tracking(state, entry)

    def handle(self, event: events.Event, now: float) -> list[tuple[str, Order]]:
        """Apply an event, and return orders by node. Store `take_changes()` before sending them."""
        state, changes = self.state, self.state.changes
        state.now = now
        _HANDLERS[type(event)](state, event)
        due = timers.advance(state, ticked=isinstance(event, events.Ticked))
        if state.watched_changes:
            conditions.review(state)
            due = True
        if state.programs.bounds and (
            changes.nodes or changes.quotas or changes.reservations or changes.users
        ):
            auto_shares.review_bounds(state)
        due |= auto_shares.resize(state)
        if state.ledger.take_dirty() or due or not isinstance(event, _ROUTINE):
            state.plan = dispatch(state)
            while auto_shares.resize(state):
                state.plan = dispatch(state)
            state.ledger.take_dirty()  # the pass has allowed for its own changes
            self._reasons.clear()
            self._blockers.clear()
        orders, state.orders = state.orders, []
        return orders

    def take_changes(self) -> Changes:
        changes, self.state.changes = self.state.changes, Changes()
        return changes

    def take_unwired(self) -> set[int]:
        """Return the tickets of the MPI attempts that have become ready for a DVM since the last call."""
        unwired, self.state.unwired = self.state.unwired, set()
        return unwired

    def why_waiting(self, job_id: int, index: int | None = None) -> str:
        """Say why a task of an unfinished job, or else its next one, has not been placed."""
        entry = self.state.jobs[job_id]
        return explain.why_task_is_held(entry, index) or explain.why_waiting(self.state, entry, self._reasons)

    def who_blocks(
        self, job_id: int, index: int | None = None, asked: explain.Asked | None = None
    ) -> Blockers | None:
        """Return the jobs whose end would make room for that task."""
        entry = self.state.jobs[job_id]
        held = explain.why_task_is_held(entry, index)
        asked = set() if asked is None else asked
        return None if held else explain.who_blocks(self.state, entry, self._blockers, asked)
