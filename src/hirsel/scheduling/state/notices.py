"""These functions decide which of a job's events its owner is told of."""

from __future__ import annotations

from hirsel.model.jobs.notify import LONG_WAIT_SECONDS
from hirsel.model.records import Job, Task
from hirsel.scheduling.state.pool_state import Notice, PoolState


def note_start(state: PoolState, job: Job, task: Task, waited: float) -> None:
    wanted = job.spec.notify_on
    if "start" in wanted or ("long-wait" in wanted and waited >= LONG_WAIT_SECONDS):
        state.changes.notices.append(Notice(job, "start", task))


def note_end(state: PoolState, job: Job) -> None:
    wanted = job.spec.notify_on
    if "end" in wanted or ("fail" in wanted and job.failed):
        state.changes.notices.append(Notice(job, "end"))


def note_trouble(state: PoolState, task: Task, event: str, reason: str) -> None:
    """Tell of a preemption or an idle warning. An array tells only of the first of each."""
    job = state.jobs[task.job].job
    if event not in job.spec.notify_on or event in job.notified:
        return
    if job.spec.array is not None:
        job.notified += (event,)
        state.changes.jobs[job.id] = job
    state.changes.notices.append(Notice(job, event, task, reason))
