"""These warnings follow from a job's records, so they need no state of their own."""

from __future__ import annotations

from hirsel.model.records import Attempt, Job, Task
from hirsel.model.text import first_of
from hirsel.model.units import format_duration
from hirsel.scheduling.state.pool_state import PoolView

NO_CHECKPOINT = (
    "it was requeued with no checkpoint reported, so it may start from zero: "
    "unless it keeps files of its own, give it a Checkpointer or `resumable(trainer)`"
)
_NO_STEPS = "only a Checkpointer or `resumable(trainer)` on rank 0 reports them"


def array_warnings(state: PoolView, job: Job) -> list[str]:
    """List what is wrong with an array, of whose tasks only the oldest that is under way is looked at."""
    entry = state.jobs.get(job.id)
    oldest = next(iter(entry.live.values()), None) if entry else None
    return task_warnings(state, job, oldest) if oldest else _refusals(state, job)


def _refusals(state: PoolView, job: Job) -> list[str]:
    """Say which nodes could not start the job's tasks."""
    names: dict[tuple[bool, str], list[str]] = {}
    for node, problem in job.refusals.items():
        names.setdefault((node in job.spec.needs.avoid, problem), []).append(state.nodes[node].name)
    return [
        f"it could not start on {first_of(sorted(each), 5)}: {problem}; "
        f"so it {'avoids' if still else 'avoided'} {'that node' if len(each) == 1 else 'those nodes'}"
        for (still, problem), each in list(names.items())[:5]
    ]


def task_warnings(state: PoolView, job: Job, task: Task) -> list[str]:
    """List what is wrong with a task, apart from the warnings that its attempts have stored."""
    warnings = _refusals(state, job)
    if task.from_zero and not (task.attempt.progress and task.attempt.progress.resumed is not None):
        warnings.append(NO_CHECKPOINT)
    if (limit := job.spec.stall_after) and task.attempts and _lacks_steps(task.attempt, limit, state.now):
        warnings.append(f"--stall-after {format_duration(limit)} has no steps to watch: {_NO_STEPS}")
    return warnings


def _lacks_steps(attempt: Attempt, limit: float, now: float) -> bool:
    if attempt.started_at is None or (attempt.progress and attempt.progress.reached is not None):
        return False
    ran_to_its_end = attempt.exit_code == 0 and attempt.reason is None and attempt.progress is None
    return (
        ran_to_its_end or (attempt.ended_at or now) - attempt.started_at > limit + 2
    )  # reports take a moment
