"""These handlers carry out users' requests about jobs. A request that is refused changes nothing."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from hirsel.model.errors import Conflict
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.spec import AutoShare, JobSpec
from hirsel.model.messages import Retime
from hirsel.model.records import Job, State, StopRequest
from hirsel.scheduling.lifecycle import auto_shares, completion, conditions
from hirsel.scheduling.policy import admin_decisions
from hirsel.scheduling.policy.admission import refuse_the_impossible, refuse_unknown_exclusions
from hirsel.scheduling.policy.offerings import with_offering
from hirsel.scheduling.policy.priority import refuse_unfair_update
from hirsel.scheduling.policy.quotas import refuse_beyond_quota
from hirsel.scheduling.policy.timed_jobs import check_times, check_update, without_ended_reservation
from hirsel.scheduling.state import events
from hirsel.scheduling.state.orders import nodes_of, order_stop, recall
from hirsel.scheduling.state.pool_state import OpenJob, PoolState


def on_submitted(state: PoolState, event: events.Submitted) -> None:
    spec = _with_gpu_by_name(state, event.user, event.spec, event.auto)
    refuse_unknown_exclusions(state, spec.needs)
    refuse_the_impossible(state, spec.needs)
    refuse_beyond_quota(state, event.user, spec)
    check_times(state, spec)
    fresh = list(event.spec.array or [(0, 1, 1)])
    size = array_indices.count(fresh)
    job = Job(id=event.id, user=event.user, spec=spec, submitted_at=state.now, size=size, fresh=fresh)
    job.held = event.held
    state.packer.learn(spec.needs, job.size)
    entry = state.jobs[job.id] = OpenJob(job)
    auto_shares.update_tracking(state, entry)
    if reason := _failed_dependency(job, event.outcomes):
        completion.cancel_waiting(state, entry, reason)
    _await_dependencies(state, job)
    if spec.conditions and job.unfinished:
        conditions.await_conditions(state, entry, event.states)
    if spec.after_each:
        conditions.await_counterparts(state, entry, list(array_indices.each(job.fresh)), event.states)
    completion.settle(state, entry, state.now)


def on_cancelled(state: PoolState, event: events.Cancelled) -> None:
    if (entry := state.jobs.get(event.job)) is None:
        return
    job, index = entry.job, event.index
    job.decisions = admin_decisions.after_cancel(job, event)
    halt = StopRequest("cancel", event.reason, job.spec.grace if event.grace is None else event.grace)
    if index is None:
        completion.cancel_waiting(state, entry, event.reason)
        recall(state, entry)
    elif entry.again and index in entry.again:
        completion.finish_task(state, entry, entry.again.pop(index), "cancelled", event.reason, state.now)
    elif index in entry.held:
        completion.finish_task(state, entry, entry.held.pop(index), "cancelled", event.reason, state.now)
    elif array_indices.contains(job.fresh, index):
        array_indices.remove(job.fresh, index)
        array_indices.merge(job.skipped, [(index, index + 1, 1)])
        job.cancelled += 1
        job.cancel_reason = event.reason
        state.note_if_watched(job.id, index, "cancelled")
    for task in entry.live.values():
        if index in (None, task.index) and not (event.only_queued and task.state == "running"):
            task.cancelling, task.reason = True, event.reason
            state.save_task(task)
            order_stop(state, task, halt)
    completion.settle(state, entry, state.now)


def on_updated(state: PoolState, event: events.Updated) -> None:
    entry = state.jobs.get(event.job.id) or OpenJob(event.job)
    old, new = entry.job.spec, event.spec
    if new.needs.gpu != old.needs.gpu:
        new = _with_gpu_by_name(state, entry.job.user, new, event.auto)
    elif new.auto and (new.needs, new.preemptible) != (old.needs, old.preemptible):
        new = auto_shares.sized(state, entry.job.user, new, event.auto)
    if new.needs.exclude != old.needs.exclude:
        refuse_unknown_exclusions(state, new.needs)
    decisions = admin_decisions.after_update(entry.job, new, event)
    if new.needs != old.needs:
        refuse_the_impossible(state, new.needs)
    if (new.needs, new.preemptible) != (old.needs, old.preemptible):
        refuse_beyond_quota(state, entry.job.user, new)
    if not event.by_admin:
        refuse_unfair_update(state, entry, new)
    check_update(state, entry, new)
    if event.states is not None:
        conditions.check_replacement(state, entry, new, event.states)
    entry.job.spec, entry.job.decisions = new, decisions
    if event.states is not None:
        conditions.replace_waits(state, entry, event.states)
    auto_shares.update_tracking(state, entry, old)
    for grant in entry.grants.values():
        state.ledger.update(grant)
    recall(state, entry)
    if (new.time_limit, new.grace) != (old.time_limit, old.grace):
        for task in entry.live.values():
            for node in nodes_of(task.attempt):
                state.order(node, Retime(task.attempt.ticket, new.time_limit, new.grace))
    state.save_job(entry)


def on_retried(state: PoolState, event: events.Retried) -> None:
    entry = state.jobs.get(event.job.id) or OpenJob(event.job)
    job = entry.job
    decisions = admin_decisions.after_retry(job, event)
    if reason := _failed_dependency(job, event.outcomes) or conditions.why_impossible(job.spec, event.states):
        raise Conflict(f"job {job.id} cannot run again yet: {reason}; retry that one first")
    spec = auto_shares.sized(state, job.user, job.spec, None) if job.spec.auto else job.spec
    refuse_the_impossible(state, spec.needs)
    refuse_beyond_quota(state, job.user, spec)
    job.decisions = decisions
    job.held |= decisions is not None and decisions.held  # ending a job and retrying it lifts no such hold
    job.spec = without_ended_reservation(state, job.spec)
    if job.outcome:  # whoever followed it and fed it has gone
        job.spec = replace(job.spec, attached=False, stdin=False, tied=False)
    for task in event.tasks:
        completion.count_finished(job, task.state, -1)
        task.state, task.reason, task.ended_at = "queued", None, None
        task.failures = task.requeues = task.keeper_losses = task.enlargements = 0
        entry.queue_again(task)
        state.save_task(task)
    if event.skipped is None:
        revived, job.skipped = job.skipped, []
    else:
        revived = [(index, index + 1, 1) for index in event.skipped]
        for index in event.skipped:
            array_indices.remove(job.skipped, index)
    job.cancelled -= array_indices.count(revived)
    if not job.cancelled:
        job.cancel_reason = None
    array_indices.merge(job.fresh, revived)
    if job.id not in state.jobs:
        state.jobs[job.id] = entry
        job.ended_at, job.restored = None, False
        _await_dependencies(state, job)
        conditions.await_conditions(state, entry, event.states)
    if job.spec.after_each:
        indices = [*(task.index for task in event.tasks), *array_indices.each(sorted(revived))]
        conditions.await_counterparts(state, entry, indices, event.states)
    auto_shares.update_tracking(state, entry)
    completion.settle(state, entry, state.now)


def on_users_changed(state: PoolState, event: events.UsersChanged) -> None:
    """Take the jobs of users who may start nothing out of the queue, and put back those of the others."""
    before = set(state.roster.obstacles)
    for record in event.records:
        state.roster.put(record)
        state.changes.users[record.name] = record
    if changed := before ^ state.roster.obstacles.keys():
        for entry in state.jobs.values():
            if entry.job.user in changed:
                recall(state, entry)
                state.update_queue(entry)


def _with_gpu_by_name(state: PoolState, user: str, spec: JobSpec, auto: AutoShare | None) -> JobSpec:
    if auto_shares.asks_for_auto(state, spec):
        return auto_shares.sized(state, user, spec, auto)
    return with_offering(state, spec)


def _failed_dependency(job: Job, outcomes: Mapping[int, State]) -> str | None:
    for other in job.spec.after + job.spec.after_failure:
        if other in outcomes and (reason := completion.broken_dependency(job.spec, other, outcomes[other])):
            return reason
    return None


def _await_dependencies(state: PoolState, job: Job) -> None:
    job.awaiting = {other for other in job.spec.after + job.spec.after_any if other in state.jobs}
    for other in job.awaiting:
        state.dependents.setdefault(other, set()).add(job.id)
