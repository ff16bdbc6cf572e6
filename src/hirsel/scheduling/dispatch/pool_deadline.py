"""These rules say what may start and what must stop when the pool is closing, or its allocation is ending."""

from __future__ import annotations

from hirsel.model.jobs.spec import JobSpec
from hirsel.model.records import StopRequest
from hirsel.model.units import format_duration
from hirsel.scheduling.state import events
from hirsel.scheduling.state.orders import order_stop
from hirsel.scheduling.state.pool_state import PoolState

MARGIN = 5.0
"""These seconds are left after the last rank's grace time, to store its end and bring the pool down."""
ENDING = "the allocation is ending"


def on_closing(state: PoolState, event: events.Closing) -> None:
    state.closing = True


def on_paused(state: PoolState, event: events.Paused) -> None:
    state.term.paused = event.reason


def on_deadline_set(state: PoolState, event: events.DeadlineSet) -> None:
    term = state.term
    if event.ends_at is not None and (term.ends_at is None or event.ends_at > term.ends_at):
        # Else a job with a long grace time could never start in a short allocation.
        term.longest_grace = max(0.0, event.ends_at - state.now - MARGIN) / 2
    term.ends_at = event.ends_at
    for entry in state.jobs.values():
        state.update_queue(entry)


def _grace(state: PoolState, spec: JobSpec) -> float:
    return min(spec.grace, state.term.longest_grace)


def why_closed(state: PoolState) -> str | None:
    """Say why no job at all may start."""
    return "the pool is going down" if state.closing else state.term.paused


def has_job_to_come(state: PoolState) -> bool:
    """Return whether a job waits only for its `--begin` or its reservation, and the pool lasts until then."""
    for entry in () if why_closed(state) else state.jobs.values():
        job = entry.job
        kept_back = job.held or job.restored or job.waits_for_others or job.user in state.roster.obstacles
        wait = state.calendar.not_before(job.spec) - state.now
        if wait > 0 and not kept_back and not too_late(state, job.spec, wait):
            return True
    return False


def too_late(state: PoolState, spec: JobSpec, after: float = 0.0) -> str | None:
    """Say why the job must wait for another allocation, if it were to start `after` so many seconds."""
    if state.term.ends_at is None:
        return None
    left = state.term.ends_at - state.now - after
    if spec.time_limit is not None and spec.time_limit > left and not spec.preemptible:
        return (
            f"its time limit of {format_duration(spec.time_limit)} passes the allocation's end; "
            "with --preemptible it would start"
        )
    return ENDING if left <= _grace(state, spec) + MARGIN else None


def stop_what_is_due(state: PoolState) -> None:
    if state.term.ends_at is None:
        return
    left = state.term.ends_at - state.now - MARGIN
    for task in state.tickets.values():
        spec, halt = state.jobs[task.job].job.spec, task.attempt.halt
        if left <= (grace := _grace(state, spec)) and not (halt and halt.grace <= grace):
            order_stop(state, task, StopRequest("fault", ENDING, grace, planned=True))
