"""This module words the notifications about jobs, as plain text."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from hirsel.model.records import Attempt, Job, Task, run_seconds
from hirsel.model.screen import screen_lines
from hirsel.model.text import counted, printable, readable
from hirsel.model.units import format_duration
from hirsel.scheduling.state.pool_state import Notice


class Message(NamedTuple):
    """What a notification says. `level` is one of Apprise's: info, success, warning or failure."""

    title: str
    body: str
    level: str


def message_of(notice: Notice, task: Task | None, name_of: Callable[[str], str]) -> Message:
    """Word a notice. For an end, `task` is the job's one task, or an array's first that failed."""
    job = notice.job
    subject = f"Hirsel job {job.id} ({printable(job.spec.name)})"
    if notice.event == "end":
        verb = "was cancelled" if job.outcome == "cancelled" else job.outcome
        level = {"succeeded": "success", "failed": "failure"}.get(job.outcome or "", "warning")
        return _message(f"{subject} {verb}", job, _ending(job, task, name_of), level)
    assert task is not None
    if notice.event == "start":
        waited = _duration((job.started_at or job.submitted_at) - job.submitted_at)
        lines = [f"It started on {_nodes(task, name_of)} after waiting {waited}."]
        return _message(f"{subject} started", job, lines, "info")
    lines = [f"{_label(job, task)} on {_nodes(task, name_of)}: {notice.reason}."]
    if notice.event == "preempt":
        lines.append("It goes back in the queue." if job.spec.requeue else "It has --no-requeue.")
    if job.spec.array is not None:
        lines.append("You will not be told of the array's other tasks.")
    stopped = "was requeued" if task.requeuing else "was preempted"
    return _message(f"{subject} {'is idle' if notice.event == 'idle' else stopped}", job, lines)


def _message(title: str, job: Job, lines: list[str], level: str = "warning") -> Message:
    return Message(title, "\n".join(map(printable, [*lines, f"`hirsel show {job.id}` says more."])), level)


def _ending(job: Job, task: Task | None, name_of: Callable[[str], str]) -> list[str]:
    lines = [_how_long(job, task if job.spec.array is None else None)]
    if job.spec.array is not None:
        counts = {"succeeded": job.succeeded, "failed": job.failed, "cancelled": job.cancelled}
        tally = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
        lines.append(f"{counted(job.size, 'task')}: {tally}.")
    if task and task.attempts:
        lines.append(f"{_label(job, task)} on {_nodes(task, name_of)}: {task.reason or task.state}.")
        if task.state == "failed" and (last := _last_lines(task.attempt)):
            lines += ["Its last lines:", *screen_lines(readable(last))]
    elif reason := (task and task.reason) or job.cancel_reason:
        lines.append(f"Reason: {reason}.")
    return lines


def _how_long(job: Job, task: Task | None) -> str:
    """Give the time that `hirsel jobs` shows, which leaves out the waits between attempts."""
    if job.started_at is None:
        return "It never ran."
    subject = "Its last attempt" if task and len(task.attempts) > 1 else "It"
    seconds = run_seconds(job, task, job.ended_at or job.started_at)
    return f"{subject} never ran." if seconds is None else f"{subject} ran for {_duration(seconds)}."


def _last_lines(attempt: Attempt) -> bytes:
    """Return those of the rank that is to blame, or if none is, of the first that has any."""
    ranks = attempt.ranks if attempt.failed_rank is None else [attempt.ranks[attempt.failed_rank]]
    return next((rank.exit.last_lines for rank in ranks if rank.exit and rank.exit.last_lines), b"")


def _label(job: Job, task: Task) -> str:
    return f"Attempt {task.attempt.number}" if job.spec.array is None else f"Task {job.id}.{task.index}"


def _nodes(task: Task, name_of: Callable[[str], str]) -> str:
    first, *others = dict.fromkeys(rank.place.node for rank in task.attempt.ranks)
    return name_of(first) + (f" and {counted(len(others), 'other node')}" if others else "")


def _duration(seconds: float) -> str:
    return format_duration(round(max(0.0, seconds)))
