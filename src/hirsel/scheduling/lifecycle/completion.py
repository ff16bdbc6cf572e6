"""These functions handle the end of an attempt, a task or a job."""

from __future__ import annotations

from msgspec.structs import replace

from hirsel.model.jobs import array_indices
from hirsel.model.jobs.job_ids import Ref
from hirsel.model.jobs.spec import JobSpec
from hirsel.model.limits import MAX_REQUEUES
from hirsel.model.records import Job, State, Task
from hirsel.scheduling.lifecycle import auto_shares, avoidance, gpu_peaks
from hirsel.scheduling.lifecycle.exit_status import Outcome, judge
from hirsel.scheduling.lifecycle.keeper_losses import KEEPER_KILLED, count_keeper_loss
from hirsel.scheduling.lifecycle.retries import has_checkpoint, retries_of, saved_a_later_step
from hirsel.scheduling.state.notices import note_end
from hirsel.scheduling.state.pool_state import OpenJob, PoolState


def end_attempt(state: PoolState, task: Task) -> None:
    """Finish a task whose ranks have all ended, or queue it again."""
    entry, attempt = state.jobs[task.job], task.attempt
    spec = entry.job.spec
    result = judge(attempt, lambda node: state.nodes[node].name)
    if count_keeper_loss(state, task):
        result = Outcome("stopped", KEEPER_KILLED)
    elif task.requeuing:  # a job that requeues itself often exits before it can be stopped
        result = Outcome("fault", task.requeuing, result.exit_code, planned=True)
    if result.kind == "fault" and not attempt.released:
        take_back(state, task)
        return
    if result.refused:
        has_run = any(rank.pid is not None for rank in attempt.ranks)
        if not avoidance.note_refusal(state, entry, task) or (has_run and not spec.requeue):
            result = result._replace(reason=f"{result.reason}{avoidance.give_up(state, entry, task)}")
        elif has_run:
            result = result._replace(kind="fault", planned=True)
        else:
            take_back(state, task)
            return
    elif task.refusals:
        task.refusals = {}
    if spec.requeue_at_limit and result.kind == "stopped":
        result = _at_time_limit(task, result)
    if result.kind == "failed" and (problem := _sick_card(state, task)):
        result = result._replace(kind="fault", reason=f"{result.reason}, and {problem}")
    if spec.needs.gpu:
        result = gpu_peaks.on_attempt_ended(state, entry.job, task, result)
    ended_at = max(rank.exit.at for rank in attempt.ranks if rank.exit)
    attempt.ended_at = max(ended_at, attempt.started_at or entry.job.submitted_at)
    attempt.reason, attempt.exit_code, attempt.failed_rank = result.reason, result.exit_code, result.rank
    state.untrack(entry, task)
    if attempt.started_at is not None:
        entry.pace = attempt.ended_at - attempt.started_at
    state.totals.attempts[result.kind] += 1
    if saved_a_later_step(task):
        task.failures = task.requeues = 0
    task.failures += result.kind == "failed"
    task.requeues += result.kind == "fault" and not result.planned
    again = (result.kind == "failed" and task.failures <= retries_of(spec, task)) or (
        result.kind == "fault" and spec.requeue and task.requeues <= MAX_REQUEUES
    )
    if result.kind == "succeeded" and len(entry.job.nodes) > 1:
        avoidance.note_success(entry, attempt)
    if again and not task.cancelling:
        if result.kind == "failed":
            avoidance.prefer_another_node(state, entry, task)
        if attempt.started_at is not None:
            task.from_zero = result.kind == "fault" and not result.outgrown and not has_checkpoint(task)
        _queue_again(state, entry, task)
    else:
        outcome, reason = _final(task, result, again, spec.requeue)
        finish_task(state, entry, task, outcome, reason, attempt.ended_at)
    settle(state, entry, attempt.ended_at)


def _at_time_limit(task: Task, result: Outcome) -> Outcome:
    """Requeue at the limit only after a newer checkpoint, or a job that gets nowhere would run for ever."""
    halts = (rank.exit.halt for rank in task.attempt.ranks if rank.exit and rank.exit.halt)
    if not any(halt.cause == "time" for halt in halts):
        return result
    if saved_a_later_step(task):
        return result._replace(kind="fault", planned=True)
    return result._replace(reason=f"{result.reason}; it saved no newer checkpoint, so it is not requeued")


def _final(task: Task, result: Outcome, again: bool, requeue: bool) -> tuple[State, str | None]:
    """Return the state and the reason of a task that gets no further attempt."""
    if result.kind == "succeeded":
        return "succeeded", None
    if result.kind == "cancelled":
        return "cancelled", result.reason
    if task.cancelling and (again or result.kind == "fault" or result.rank is None):
        return "cancelled", task.reason
    if result.kind == "fault":
        why = f"it had already been requeued {MAX_REQUEUES} times" if requeue else "it has --no-requeue"
        return "failed", f"{result.reason}; {why}"
    return "failed", result.reason


def _sick_card(state: PoolState, task: Task) -> str | None:
    for rank in task.attempt.ranks:
        node = state.nodes[rank.place.node]
        for lease in rank.place.leases:
            for card in node.record.cards:
                if card.uuid == lease.card_uuid and card.problem:
                    return f"card {card.index} on {node.name} is unhealthy: {card.problem}"
    return None


def take_back(state: PoolState, task: Task) -> None:
    """Undo an attempt that is known never to have run."""
    entry = state.jobs[task.job]
    state.untrack(entry, task)
    task.attempts.pop()
    entry.pace = None
    if task.cancelling:
        finish_task(state, entry, task, "cancelled", task.reason, state.now)
    else:
        _queue_again(state, entry, task)
    settle(state, entry, state.now)


def _queue_again(state: PoolState, entry: OpenJob, task: Task) -> None:
    task.state, task.requeuing = "queued", None
    entry.queue_again(task)
    state.save_task(task)


def finish_task(
    state: PoolState, entry: OpenJob, task: Task, outcome: State, reason: str | None, at: float
) -> None:
    task.state, task.reason, task.ended_at, task.cancelling = outcome, reason, at, False
    task.requeuing, task.unmet = None, ()
    state.note_if_watched(task.job, task.index, outcome)
    entry.job.held_tasks.discard(task.index)
    if task.refusals:
        task.refusals = {}
    count_finished(entry.job, outcome, 1)
    state.save_task(task)


def count_finished(job: Job, outcome: State, tasks: int) -> None:
    if outcome == "succeeded":
        job.succeeded += tasks
    elif outcome == "failed":
        job.failed += tasks
    else:
        job.cancelled += tasks


def cancel_waiting(state: PoolState, entry: OpenJob, reason: str) -> None:
    """Cancel every task that has no attempt under way."""
    job = entry.job
    job.cancel_reason = reason
    job.cancelled += array_indices.count(job.fresh)
    if job.id in state.watched_jobs:
        for index in array_indices.each(job.fresh):
            if Ref(job.id, index) in state.watchers:
                state.note_if_watched(job.id, index, "cancelled")
    array_indices.merge(job.skipped, job.fresh)
    job.fresh = []
    for task in (*(entry.again or {}).values(), *entry.held.values()):
        finish_task(state, entry, task, "cancelled", reason, state.now)
    entry.again, entry.held = None, {}


def broken_dependency(spec: JobSpec, other: int, outcome: State) -> str | None:
    """Say why a job can never start now that `other` has ended so, if that is the case."""
    broken = other in (spec.after_failure if outcome == "succeeded" else spec.after)
    return why_not_followed(Ref(other), outcome) if broken else None


def why_not_followed(other: Ref, outcome: State) -> str:
    if outcome == "succeeded":
        return f"job {other}, whose failure it was to follow, succeeded"
    return f"job {other}, which it was to follow, {'failed' if outcome == 'failed' else 'was cancelled'}"


def settle(state: PoolState, entry: OpenJob, at: float) -> None:
    """Store a changed job. If it has ended, close it and tell the jobs that wait for it."""
    changed = [entry]
    while changed:  # not recursive: a chain of dependencies may be very long
        entry = changed.pop()
        job = entry.job
        state.save_job(entry)
        if (outcome := job.outcome) is None or job.id not in state.jobs:
            continue
        job.ended_at, job.held = max(at, job.submitted_at), False
        if job.spec.needs.avoid:
            job.spec = replace(job.spec, needs=replace(job.spec.needs, avoid=()))
        del state.jobs[job.id]
        auto_shares.update_tracking(state, entry, job.spec)
        state.totals.jobs[outcome] += 1
        note_end(state, job)
        for other in job.awaiting:
            state.dependents.get(other, set()).discard(job.id)
        job.awaiting, job.unmet = set(), ()
        state.note_if_watched(job.id, None, outcome)
        state.watched_jobs.discard(job.id)
        for dependent_id in sorted(state.dependents.pop(job.id, ())):
            dependent = state.jobs[dependent_id]
            dependent.job.awaiting.discard(job.id)
            if reason := broken_dependency(dependent.job.spec, job.id, outcome):
                cancel_waiting(state, dependent, reason)
            changed.append(dependent)
