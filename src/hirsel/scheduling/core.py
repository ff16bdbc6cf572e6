"""The pool's state machine. Its state changes only through `SchedulerCore.handle`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import Any, NamedTuple

from hirsel.model.external_leases import ExternalLease
from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.messages import Order
from hirsel.model.offerings import Offering
from hirsel.model.quotas import Policy, Quota
from hirsel.model.records import Job, Node, Task
from hirsel.scheduling.dispatch import pool_deadline
from hirsel.scheduling.dispatch.cycle import dispatch
from hirsel.scheduling.leases import acquire, transitions
from hirsel.scheduling.lifecycle import idle_usage, job_requests, rank_reports
from hirsel.scheduling.lifecycle import nodes as membership
from hirsel.scheduling.policy import offerings, quotas
from hirsel.scheduling.policy.pending_reasons import why_capped, why_no_capacity
from hirsel.scheduling.resources.capacity import is_allowed
from hirsel.scheduling.resources.keeper_revisions import why_kept_from
from hirsel.scheduling.state import events
from hirsel.scheduling.state.orders import nodes_of
from hirsel.scheduling.state.pool_state import Changes, Grant, OpenJob, PoolState

_HANDLERS: dict[type, Callable[[PoolState, Any], None]] = {
    events.Submitted: job_requests.on_submitted,
    events.Cancelled: job_requests.on_cancelled,
    events.Held: job_requests.on_held,
    events.Updated: job_requests.on_updated,
    events.Retried: job_requests.on_retried,
    events.Joined: membership.on_joined,
    events.Reported: membership.on_reported,
    events.Left: membership.on_left,
    events.Drained: membership.on_drained,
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
    events.Remade: transitions.on_remade,
    events.QuotaSet: quotas.on_quota_set,
    events.Tallied: idle_usage.on_tallied,
}


class Team(NamedTuple):
    policy: Policy = Policy()
    quotas: Iterable[Quota] = ()
    hours: Iterable[tuple[int, str, float]] = ()
    """The weight that each user gained in each past hour."""
    now: float = 0.0


class SchedulerCore:
    def __init__(
        self,
        nodes: Iterable[Node] = (),
        jobs: Iterable[Job] = (),
        tasks: Iterable[Task] = (),
        last_ticket: int = 0,
        loans: Iterable[ExternalLease] = (),
        offerings: Iterable[Offering] = (),
        team: Team | None = None,
    ) -> None:
        """Take up the stored nodes, and the unfinished jobs and tasks. Every node starts out lost."""
        state = self.state = PoolState(last_ticket)
        self._reasons: dict[tuple[ResourceRequest, int], str] = {}
        state.policy, quotas, hours, state.now = team or Team()
        state.quotas, state.tallied_at = {quota.user: quota for quota in quotas}, state.now
        for hour, user, weight in hours:
            state.user(user).recent += weight * 0.5 ** (
                max(0, state.now - (hour + 1) * 3600) / state.policy.half_life
            )
        for node in nodes:
            state.add_node(node)
        for loan in loans:
            state.loans[loan.id] = state.nodes[loan.node].loans[loan.id] = loan
        state.offerings = {offering.name: offering for offering in offerings}
        for job in jobs:
            state.jobs[job.id] = OpenJob(job)
            for other in job.awaiting:
                state.dependents.setdefault(other, set()).add(job.id)
        for task in sorted(tasks, key=lambda task: task.attempt.ticket if task.under_way else 0):
            entry = state.jobs[task.job]
            if not task.under_way:
                entry.queue_again(task)
                continue
            if (attempt := task.attempt).grant not in state.grants:
                places, since = [rank.place for rank in attempt.ranks], attempt.started_at or state.now
                state.open_grant(entry, Grant(attempt.grant, task.job, places, None, since))
            state.track(entry, task)
        for entry in state.jobs.values():
            state.line_up(entry)

    def handle(self, event: events.Event, now: float) -> list[tuple[str, Order]]:
        """Apply an event, and return orders by node. Store `take_changes()` before sending them."""
        state = self.state
        state.now = now
        _HANDLERS[type(event)](state, event)
        if state.needs_pass:
            dispatch(state)
            state.needs_pass = False
            self._reasons.clear()
        orders, state.orders = state.orders, []
        return orders

    def take_changes(self) -> Changes:
        changes, self.state.changes = self.state.changes, Changes()
        return changes

    def why_waiting(self, job_id: int) -> str:
        """Why the next task of an unfinished job has not been given a place."""
        state = self.state
        entry = state.jobs[job_id]
        job = entry.job
        if job.held:
            return f"it is held; `hirsel resume {job.id}` lets it start"
        if job.awaiting:
            first = min(job.awaiting)
            more = f", and for {len(job.awaiting) - 1} more" if len(job.awaiting) > 1 else ""
            return f"waits for job {first} to {'succeed' if first in job.spec.after else 'end'}{more}"
        if state.closing:
            return "the pool is going down"
        if reason := state.term.paused or pool_deadline.too_late(state, job.spec):
            return reason
        if entry.preparing:
            return "its MIG instance is being made"
        if entry.throttled:
            return f"at most {job.spec.max_parallel} of its tasks may run at once"
        if part := not job.spec.preemptible and state.quota_blocked.get((job.user, job.spec.needs)):
            return f"it would pass the quota of {job.user}, which is {part}; --preemptible lifts that"
        ahead = list(takewhile(lambda reservation: reservation.job != job.id, state.reservations))
        if stopping := self._making_way(job.id):
            return f"waits for job {' and job '.join(map(str, stopping[:5]))} to stop and make way"
        if reason := why_capped(state, job):
            return reason
        key = job.spec.needs, len(ahead)
        if key not in self._reasons:
            needs = job.spec.needs
            infos = (node.record.info for node in state.members())
            outdated = why_kept_from((info for info in infos if is_allowed(info, needs.on)), needs)
            full = why_no_capacity(state, needs, ahead) if state.candidates(needs) or not outdated else None
            self._reasons[key] = "; ".join(filter(None, [full, outdated]))
        return self._reasons[key]

    def estimated_start(self, job_id: int) -> float | None:
        """The latest that a waiting job should start, where time limits or an eviction tell."""
        state = self.state
        start = next((each.start for each in state.reservations if each.job == job_id), None)
        if start is None:
            return None
        graces = (state.jobs[other].job.spec.grace for other in self._making_way(job_id))
        return start + max(graces, default=0.0)

    def _making_way(self, job_id: int) -> list[int]:
        """The jobs that are being stopped, and whose places are all that it waits for."""
        state, jobs = self.state, set()
        for reservation in state.reservations:
            if reservation.job == job_id and reservation.start is not None and reservation.start <= state.now:
                for node, places in reservation.places.items():
                    cards = {lease.card_uuid for place in places for lease in place.leases}
                    for (grant, _), holding in state.nodes[node].holdings.items():
                        held = {lease.card_uuid for lease in holding.place.leases}
                        near = not cards or not held or cards & held
                        if grant in reservation.leaving and near:
                            jobs.add(holding.job)
        return sorted(jobs)

    def how_it_goes(self, task: Task) -> str | None:
        """What there is to say of a task with an attempt under way."""
        attempt = task.attempt
        nodes = [self.state.nodes[node] for node in nodes_of(attempt)]
        notes = [f"it is being stopped: {attempt.halt.reason}"] if attempt.halt else []
        for node in nodes:
            if node.keeper is None:
                notes.append(f"node {node.name} is lost")
                if node.record.dead and not self.state.jobs[task.job].job.spec.requeue:
                    notes.append(f"if it is gone for good, use `hirsel node dead {node.name}`")
        if not notes and task.state == "queued":
            notes.append(f"it is starting on {nodes[0].name}")
        return "; ".join(notes) or None
