"""When the pool's clock steps, the stored times from which durations still count are moved with it."""

from __future__ import annotations

import sqlite3

from msgspec.structs import replace

from hirsel.controller.store.records import Store
from hirsel.controller.store.steps import StepStore
from hirsel.model.records import Attempt
from hirsel.model.timeline import ClockStep
from hirsel.scheduling.state.pool_state import Changes

_UPDATES = (
    "UPDATE tokens SET made_at = made_at + :step, expires_at = expires_at + :step WHERE made_at >= :since",
    "UPDATE invitations SET made_at = made_at + :step, expires_at = expires_at + :step "
    "WHERE made_at >= :since",
    "UPDATE members SET removed_at = removed_at + :step WHERE removed_at >= :since",
    # The records of finished jobs keep their dates. These columns are what pruning and `wait --all` go by.
    "UPDATE jobs SET started_at = started_at + :step WHERE ended_at IS NOT NULL AND started_at >= :since",
    "UPDATE jobs SET ended_at = ended_at + :step WHERE ended_at >= :since",
    "UPDATE meta SET value = value + :step WHERE key GLOB 'waited_at*' AND value >= :since",
)


def move_times(store: Store, step: ClockStep) -> None:
    """Move the stored times by a step of the clock.

    A lease keeps its `made_at`, since its node would take it for another lease and disown its vGPUs.
    """
    changes, step_store, job_steps = Changes(), StepStore(store.database), []
    for job in store.open_jobs():
        job.submitted_at = step.moved(job.submitted_at)
        job.started_at = job.started_at and step.moved(job.started_at)
        changes.jobs[job.id] = job
        for task in store.open_tasks(job.id):
            for attempt in task.attempts:
                _move_attempt(attempt, step)
                job_steps += step_store.of_attempt(job.id, attempt.ticket)
            changes.tasks[job.id, task.index] = task
    store.save(changes, int(store.number("last_ticket")))
    for each in job_steps:
        each.started_at = step.moved(each.started_at)
        each.ended_at = each.ended_at and step.moved(each.ended_at)
    step_store.save(*job_steps)
    with store.database.transaction() as sql:
        for statement in _UPDATES:
            sql.execute(statement, {"step": step.seconds, "since": step.since})
        if hours := round(step.seconds / 3600):
            _move_usage(sql, hours, step.since / 3600 - 1)


def _move_usage(sql: sqlite3.Connection, hours: int, after: float) -> None:
    """Move the hourly sums, and add each to any that its new hour already has."""
    rows = sql.execute("SELECT * FROM usage WHERE hour > ?", (after,))
    moved = [(hour + hours, *rest) for hour, *rest in rows]
    names = [column[0] for column in rows.description]
    sums = ", ".join(f"{name} = {name} + excluded.{name}" for name in names[2:])
    sql.execute("DELETE FROM usage WHERE hour > ?", (after,))
    places = ", ".join("?" * len(names))
    sql.executemany(
        f"INSERT INTO usage VALUES ({places}) ON CONFLICT (hour, user) DO UPDATE SET {sums}", moved
    )


def _move_attempt(attempt: Attempt, step: ClockStep) -> None:
    attempt.started_at = attempt.started_at and step.moved(attempt.started_at)
    attempt.ended_at = attempt.ended_at and step.moved(attempt.ended_at)
    attempt.commits = tuple((step.moved(at), number) for at, number in attempt.commits)
    for rank in attempt.ranks:
        rank.exit = rank.exit and replace(rank.exit, at=step.moved(rank.exit.at))
