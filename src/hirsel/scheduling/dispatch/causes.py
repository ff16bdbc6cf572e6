"""These functions give one word, for programs, for why a task waits or how it ended.

`explain.py` has the same in sentences, which cost more to make.
"""

from __future__ import annotations

from typing import Literal

from hirsel.model.records import Job, Task
from hirsel.scheduling.state.pool_state import PoolState

Waiting = Literal[
    "held", "held_by_admin", "dependency", "begin", "reservation", "max_parallel", "quota", "capacity", "turn"
]
Ending = Literal["time_limit", "out_of_memory", "preempted", "fault", "not_started"]


def waiting_cause(state: PoolState, job: Job, task_is_held: bool) -> Waiting:
    """`capacity` is the cause for the job that is next to start, and `turn` for those behind it."""
    spec, plan = job.spec, state.plan
    if job.restored or job.user in state.roster.obstacles:
        return "held_by_admin"
    if job.held or task_is_held:
        return "held_by_admin" if job.decisions and job.decisions.held else "held"
    if job.waits_for_others or (spec.after_each and not state.jobs[job.id].has_tasks_to_give):
        return "dependency"
    if (spec.begin or spec.needs.reservation) and state.calendar.not_before(spec) > state.now:
        return "begin" if spec.begin and spec.begin > state.now else "reservation"
    if spec.max_parallel is not None and state.jobs[job.id].throttled:
        return "max_parallel"
    over_quota = plan.quota_blocked and not spec.preemptible and (job.user, spec.needs) in plan.quota_blocked
    if over_quota or isinstance(plan.blocker_of(job), str):
        return "quota"
    is_next = plan.holds[0].job == job.id if plan.holds else state.queue.is_first(job.id)
    return "capacity" if is_next else "turn"


def ending_cause(task: Task) -> Ending | None:
    """Return what made a task fail, unless it simply exited so."""
    if task.state != "failed" or not task.attempts:
        return None
    exits = [rank.exit for rank in task.attempt.ranks if rank.exit]
    halts = [halt for halt in (*(exit.halt for exit in exits), task.attempt.halt) if halt]
    if fault := next((halt for halt in halts if halt.cause == "fault"), None):
        return "preempted" if fault.planned else "fault"
    if any(halt.cause == "time" for halt in halts):
        return "time_limit"
    if any(halt.cause == "overrun" for halt in halts) or any(exit.oom_kills for exit in exits):
        return "out_of_memory"
    return "not_started" if any(exit.problem for exit in exits) else None
