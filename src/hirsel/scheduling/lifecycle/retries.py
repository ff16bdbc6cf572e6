"""A task that makes checkpoints gets retries without asking, and gets back those that it has spent."""

from __future__ import annotations

from hirsel.model.jobs.spec import JobSpec
from hirsel.model.records import Attempt, Task

RETRIES_ONCE_SAVED = 3


def latest_saved(attempt: Attempt) -> int | None:
    """Return the step of the newest checkpoint that the attempt is known to have made or found."""
    steps = (attempt.progress.committed, attempt.progress.resumed) if attempt.progress else ()
    return next((step for step in steps if step is not None), None)


def has_checkpoint(task: Task) -> bool:
    return any(latest_saved(attempt) is not None for attempt in task.attempts)


def saved_a_later_step(task: Task) -> bool:
    """Return whether the last attempt committed a later step than any before.

    Saving the same step again is a crash loop.
    """
    progress = task.attempt.progress
    if progress is None or progress.committed is None:
        return False
    earlier = [progress.resumed, *map(latest_saved, task.attempts[:-1])]
    return all(step is None or progress.committed > step for step in earlier)


def retries_of(spec: JobSpec, task: Task) -> int:
    if spec.retries is not None:
        return spec.retries
    may_restart = spec.requeue and (has_checkpoint(task) or spec.stall_after is not None)
    return RETRIES_ONCE_SAVED if may_restart else 0
