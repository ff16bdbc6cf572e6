"""These views say which code a job was submitted with, and which it ran."""

from __future__ import annotations

from typing import Any

from hirsel.controller.controller import Controller
from hirsel.model.jobs.spec import Command
from hirsel.model.records import Attempt, Job, Task
from hirsel.model.text import first_of, readable


def code_view(command: Command) -> dict[str, Any]:
    snapshot = command.snapshot
    return {
        "commit": command.commit or None,
        "dirty": snapshot and snapshot.dirty,
        "snapshot": snapshot and {"id": snapshot.id, "root": readable(snapshot.root)},
        "clean_env": command.clean_env,
    }


def commit_of(attempt: Attempt) -> str | None:
    return next((rank.commit for rank in attempt.ranks if rank.commit), None)


def code_warnings(controller: Controller, job: Job, command: Command, task: Task | None) -> list[str]:
    """Warn if the task, or any of the array's, started at another commit, and if pruning spared the job."""
    if command.snapshot:
        ended_at, why = controller.snapshots.kept.get(job.id, (None, ""))
        return [f"it is not pruned, because {why}"] if why and ended_at == job.ended_at else []
    ranks = (rank for attempt in task.attempts for rank in attempt.ranks) if task else ()
    seen = list(dict.fromkeys(rank.commit for rank in ranks if rank.commit) if task else job.commits)
    if not (others := [commit[:12] for commit in seen if commit != (command.commit or seen[0])]):
        return []
    first = (
        f"was submitted at commit {command.commit[:12]}" if command.commit else f"ran commit {seen[0][:12]}"
    )
    who = "it" if task else "some of its tasks"
    return [
        f"its code changed: it {first}, but {who} started at commit {first_of(others, 3)}; "
        "--snapshot runs the code as it was submitted"
    ]
