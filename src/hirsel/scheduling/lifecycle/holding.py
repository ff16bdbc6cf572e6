"""These functions hold and resume a job, or single tasks of an array. What already runs goes on."""

from __future__ import annotations

from hirsel.model.errors import Conflict
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.job_ids import Ref
from hirsel.model.limits import MAX_HELD_TASKS
from hirsel.model.records import Job, Task
from hirsel.scheduling.policy import admin_decisions
from hirsel.scheduling.state import events
from hirsel.scheduling.state.orders import recall
from hirsel.scheduling.state.pool_state import OpenJob, PoolState


def on_held(state: PoolState, event: events.Held) -> None:
    entry, index = state.jobs.get(event.job), event.index
    if entry is None or not (index is None or _is_unfinished(entry, index)):
        name = Ref(event.job, index)
        raise Conflict(f"job {name} has ended; to run it again, use `hirsel retry {name}`")
    refuse_too_many_holds(entry.job, event)
    set_hold(state, entry, event)


def refuse_too_many_holds(job: Job, event: events.Held) -> None:
    if event.index is None:
        return
    # One task of a held array is resumed by holding each of the others.
    count = len(job.held_tasks | {event.index}) if event.held else job.unfinished - 1 if job.held else 0
    if count > MAX_HELD_TASKS:
        raise Conflict(
            f"at most {MAX_HELD_TASKS:,} tasks of an array can be held one by one; "
            f"hold or resume all of job {job.id}"
        )


def set_hold(state: PoolState, entry: OpenJob, event: events.Held) -> None:
    """Carry out the event. It raises, with nothing changed, if the caller may not lift the hold."""
    job, index = entry.job, event.index
    job.decisions = admin_decisions.after_hold(job, event)
    if index is None:
        job.held = event.held
        job.restored &= event.held
        for each in () if event.held else list(job.held_tasks):
            _resume_task(entry, each)
    elif event.held:
        _hold_task(state, entry, index)
    else:
        if job.held:
            job.held = False
            for each in [*entry.live, *(entry.again or ()), *array_indices.each(job.fresh)]:
                _hold_task(state, entry, each)
        _resume_task(entry, index)
    if event.held:
        recall(state, entry)
    state.save_job(entry)


def _is_unfinished(entry: OpenJob, index: int) -> bool:
    recorded = index in entry.live or index in entry.held or index in (entry.again or ())
    return recorded or array_indices.contains(entry.job.fresh, index)


def _hold_task(state: PoolState, entry: OpenJob, index: int) -> None:
    job = entry.job
    job.held_tasks.add(index)
    if entry.again and index in entry.again:
        entry.held[index] = entry.again.pop(index)
    elif array_indices.contains(job.fresh, index):
        array_indices.remove(job.fresh, index)
        entry.held[index] = Task(job=job.id, index=index)
        state.save_task(entry.held[index])


def _resume_task(entry: OpenJob, index: int) -> None:
    entry.job.held_tasks.discard(index)
    if task := entry.held.pop(index, None):
        entry.queue_again(task)
