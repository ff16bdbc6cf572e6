"""These functions keep a job, or single tasks of an array, waiting until its conditions are met.

Handlers only note in `PoolState.watched_changes` that a watched task has started or ended.
`review` then acts on those notes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from hirsel.model.errors import Conflict
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.job_ids import Ref
from hirsel.model.jobs.spec import Condition, JobSpec
from hirsel.model.records import State, Task
from hirsel.scheduling.lifecycle import completion
from hirsel.scheduling.state.pool_state import OpenJob, PoolState

States = Mapping[Ref, State]
"""The states of what a job waits for. One that is absent does not exist, and so is not waited for."""
_MET_BY = {
    "start": ("running", "succeeded", "failed", "cancelled"),
    "end": ("succeeded", "failed", "cancelled"),
    "succeed": ("succeeded",),
    "fail": ("failed", "cancelled"),
}


def subjects(spec: JobSpec) -> Iterator[Ref]:
    """Yield the jobs and tasks whose states decide when the job may start."""
    yield from map(_subject, spec.conditions)
    for other in spec.after_each:
        yield Ref(other)
        yield from (Ref(other, index) for index in array_indices.each(spec.array or []))


def why_impossible(spec: JobSpec, states: States) -> str | None:
    return _judged(spec.conditions, spec.any_condition, states)[1]


def await_conditions(state: PoolState, entry: OpenJob, states: States) -> None:
    """Make a job that has just been submitted, or has come back, wait for those that are not yet met."""
    job = entry.job
    known = dict(states)
    for ref in map(_subject, job.spec.conditions):
        if ref.task is None and ref.job in state.jobs and _has_all_started(state.jobs[ref.job]):
            known[ref] = "running"
    gone = {ref for ref in map(_subject, job.spec.conditions) if ref not in known}
    job.unmet = tuple(each for each in job.spec.conditions if _subject(each) not in gone)
    if gone and job.spec.any_condition:
        job.unmet = ()
    _review_job(state, entry, known)
    state.watch(job.unmet, Ref(job.id))


def check_replacement(state: PoolState, entry: OpenJob, new: JobSpec, states: States) -> None:
    """Refuse new conditions for a job that no longer waits, and those that could never be met."""
    id = entry.job.id
    if entry.live or id not in state.jobs:
        raise Conflict(f"job {id} has started, so it can wait for no other")
    if new.after_each:
        raise Conflict(f"job {id} follows another task by task, which cannot be changed")
    if reason := why_impossible(new, states):
        raise Conflict(f"job {id} could then never start: {reason}")
    seen, ahead = set[int](), {each.job for each in new.conditions}
    while ahead:
        if (other := ahead.pop()) == id:
            raise Conflict(f"job {id} would then wait for itself")
        seen.add(other)
        if other in state.jobs:
            job = state.jobs[other].job
            ahead |= {*job.awaiting, *job.spec.after_each, *(each.job for each in job.unmet)} - seen


def replace_waits(state: PoolState, entry: OpenJob, states: States) -> None:
    """Make a job wait for its spec's conditions, and no longer for anything else."""
    for other in entry.job.awaiting:
        state.dependents[other].discard(entry.job.id)
    entry.job.awaiting = set()
    await_conditions(state, entry, states)


def await_counterparts(state: PoolState, entry: OpenJob, indices: Iterable[int], states: States) -> None:
    """Make each queued task wait for that of its index in `after_each`, or for all where there is none."""
    job, others = entry.job, [other for other in entry.job.spec.after_each if Ref(other) in states]
    for index in indices:
        wanted = [Condition(x, index if Ref(x, index) in states else None) for x in others]
        unmet, impossible = _judged(wanted, False, states)
        if not (unmet or impossible):
            continue
        if array_indices.contains(job.fresh, index):
            array_indices.remove(job.fresh, index)
        task = entry.held.get(index) or (entry.again and entry.again.pop(index, None))
        task = entry.held[index] = task or Task(job=job.id, index=index)
        task.unmet = tuple(wanted)
        _review_task(state, entry, task, states)
        state.watch(task.unmet, Ref(job.id, index))


def review(state: PoolState) -> None:
    """Release or cancel what waited for the jobs and tasks that have changed, which may change others."""
    while state.watched_changes:
        ref, reached = state.watched_changes.popleft()
        _review_watchers(state, ref, reached)
        whole = Ref(ref.job)
        if whole in state.watchers and ref.job in state.jobs and _has_all_started(state.jobs[ref.job]):
            _review_watchers(state, whole, "running")


def _review_watchers(state: PoolState, ref: Ref, reached: State) -> None:
    watchers = state.watchers.get(ref, ()) if reached == "running" else state.watchers.pop(ref, ())
    for job, index in sorted(watchers, key=lambda watcher: (watcher.job, watcher.task or 0)):
        if (entry := state.jobs.get(job)) is None:
            continue
        if index is None and entry.job.unmet:
            _review_job(state, entry, {ref: reached})
        elif index is not None and (task := entry.held.get(index)) and task.unmet:
            _review_task(state, entry, task, {ref: reached})
        else:
            continue
        completion.settle(state, entry, state.now)


def _review_job(state: PoolState, entry: OpenJob, states: States) -> None:
    job, before = entry.job, entry.job.unmet
    job.unmet, impossible = _judged(before, job.spec.any_condition, states)
    if impossible:
        completion.cancel_waiting(state, entry, impossible)
    elif delay := max((each.delay for each in set(before).difference(job.unmet)), default=0):
        job.spec = replace(job.spec, begin=max(job.spec.begin or 0, state.now + delay))


def _review_task(state: PoolState, entry: OpenJob, task: Task, states: States) -> None:
    task.unmet, impossible = _judged(task.unmet, False, states)
    del entry.held[task.index]
    if impossible:
        completion.finish_task(state, entry, task, "cancelled", impossible, state.now)
    else:
        entry.queue_again(task)
        state.save_task(task)


def _judged(
    conditions: Sequence[Condition], any_one: bool, states: States
) -> tuple[tuple[Condition, ...], str | None]:
    """Return the conditions that are still to wait for, or else why the wait would never end."""
    unmet, broken = [], None
    for each in conditions:
        reached = states.get(_subject(each), "queued")
        if reached in _MET_BY[each.event]:
            if any_one:
                return (), None
        elif reached in _MET_BY["end"]:
            broken = completion.why_not_followed(_subject(each), reached)
        else:
            unmet.append(each)
    return ((), broken) if broken and not (any_one and unmet) else (tuple(unmet), None)


def _subject(condition: Condition) -> Ref:
    return Ref(condition.job, condition.task)


def _has_all_started(entry: OpenJob) -> bool:
    if entry.has_tasks_to_give or entry.held:
        return False
    return all(task.attempt.started_at is not None for task in entry.live.values())
