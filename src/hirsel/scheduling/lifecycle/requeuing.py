"""This handler puts running and ended tasks back in the queue, under the same ids."""

from __future__ import annotations

from hirsel.model.errors import Conflict
from hirsel.model.jobs.job_ids import Ref
from hirsel.model.limits import MAX_REQUEUED_ATTEMPTS
from hirsel.model.records import StopRequest, Task
from hirsel.scheduling.lifecycle import holding, job_requests
from hirsel.scheduling.state import events
from hirsel.scheduling.state.orders import order_stop
from hirsel.scheduling.state.pool_state import OpenJob, PoolState


def on_requeued(state: PoolState, event: events.Requeued) -> None:
    name = Ref(event.job, event.index)
    entry = state.jobs.get(event.job)
    running = _running(entry, event.index) if entry else []
    if event.ended:
        job = event.ended.job
    elif entry and running:
        job = entry.job
    else:
        raise Conflict(f"job {name} is queued or being cancelled, so there is nothing to requeue")
    if not job.spec.requeue:
        raise Conflict(f"job {name} has --no-requeue")
    tasks = (*running, *(event.ended.tasks if event.ended else ()))
    if any(len(task.attempts) >= MAX_REQUEUED_ATTEMPTS for task in tasks):
        raise Conflict(f"job {name} has had {MAX_REQUEUED_ATTEMPTS:,} attempts, which is the limit")
    if event.hold:
        holding.refuse_too_many_holds(job, event.hold)
    if event.ended:
        job_requests.on_retried(state, event.ended)
    for task in running:
        task.requeuing = event.reason
        state.save_task(task)
        order_stop(state, task, StopRequest("fault", event.reason, job.spec.grace, planned=True))
    if event.hold:
        holding.set_hold(state, state.jobs[job.id], event.hold)


def _running(entry: OpenJob, index: int | None) -> list[Task]:
    """Return the tasks to stop. One that is named may be the caller, so it need not have reported a start."""
    if index is None:
        tasks = [task for task in entry.live.values() if task.attempt.phase != "prefilled"]
    else:
        tasks = [entry.live[index]] if index in entry.live else []
    return [task for task in tasks if not task.cancelling]
