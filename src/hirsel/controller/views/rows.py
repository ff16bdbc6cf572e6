"""This module finds the rows of the compact listing, which `views/columns.py` then fills in.

A row is one task, or all those tasks of an array that are alike because they have never started.
"""

from __future__ import annotations

import contextlib
import heapq
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from hirsel.controller.controller import Controller
from hirsel.model.errors import NotFound
from hirsel.model.jobs.array_indices import Runs
from hirsel.model.jobs.job_ids import Ref
from hirsel.model.records import Job, State, Task
from hirsel.scheduling.state.pool_state import OpenJob

PAGE = 20_000
"""A page ends once this many jobs and ended tasks have been looked at."""


class Row(Struct, gc=False):
    """One row of the listing. It has either a task's record, or no task that has ever been given out."""

    job: Job
    state: State
    task: Task | None = None
    runs: Runs | None = None
    """The indices of an array that the row stands for."""
    held: bool = False
    """Its tasks are held one by one."""


class Selection(NamedTuple):
    """Which rows are wanted. An empty list of jobs, users or names selects all."""

    jobs: Sequence[Ref] = ()
    users: Sequence[str] = ()
    names: Sequence[str] = ()
    """Whole names, in folded case."""
    ended_since: float | None = None
    """Without this, only unfinished tasks are listed."""


def find_rows(controller: Controller, wanted: Selection, after: Ref) -> tuple[list[Row], Ref | None]:
    """Return a page of rows in the order of their jobs, and its last job or task if there are more."""
    unfinished, since = controller.view.jobs, wanted.ended_since
    single = _single_tasks(wanted.jobs)
    users, names = set(wanted.users), set(wanted.names)
    rows: list[Row] = []
    left = PAGE
    for id in _job_ids(controller, wanted, after.job - (after.task is not None)):
        if left <= 0:
            return rows, Ref(id - 1)
        left -= 1
        entry = unfinished.get(id)
        job = entry.job if entry else since is not None and controller.store.job(id)
        if not job or (users and job.user not in users) or (names and job.spec.name.casefold() not in names):
            continue
        if id in single:
            rows += _named_tasks(controller, job, single[id] if job.spec.array else (), since)
        elif job.spec.array is not None:
            last = after.task if id == after.job else None
            rows += _unrecorded_and_unfinished(job, entry, since) if last is None else ()
            if since is not None and job.unfinished < job.size:
                tasks = controller.store.tasks(id, None, -1 if last is None else last, PAGE)
                rows += [Row(job, x.state, x) for x in tasks if x.ended_at and x.ended_at >= since]
                if len(tasks) == PAGE:
                    return rows, Ref(id, tasks[-1].index)
                left -= len(tasks)
        elif entry is None:
            rows += _named_tasks(controller, job, [0], since)
        elif job.fresh:
            rows.append(Row(job, "queued"))
        else:
            rows += _unrecorded_and_unfinished(job, entry, None)
    return rows, None


def _single_tasks(refs: Sequence[Ref]) -> dict[int, list[int]]:
    """Return the tasks that are named, for each job that is not also named whole."""
    whole, tasks = {ref.job for ref in refs if ref.task is None}, dict[int, list[int]]()
    for job, index in dict.fromkeys(refs):
        if index is not None and job not in whole:
            tasks.setdefault(job, []).append(index)
    return tasks


def _job_ids(controller: Controller, wanted: Selection, after: int) -> Iterable[int]:
    if wanted.jobs:
        return sorted({ref.job for ref in wanted.jobs if ref.job > after})
    unfinished = sorted(id for id in controller.view.jobs if id > after)
    if wanted.ended_since is None:
        return unfinished
    query = (
        "SELECT id FROM jobs WHERE ended_at >= ?1 AND id > ?2"
        " AND (?3 = '[]' OR user IN (SELECT value FROM json_each(?3)))"
        " AND (?4 = '[]' OR folded_name IN (SELECT value FROM json_each(?4))) ORDER BY +id LIMIT ?5"
    )
    values = wanted.ended_since, after, json.dumps(wanted.users), json.dumps(wanted.names), PAGE + 1
    ended = [id for (id,) in controller.store.database.sql.execute(query, values)]
    return heapq.merge(unfinished, ended)


def _named_tasks(
    controller: Controller, job: Job, indices: Iterable[int], since: float | None
) -> Iterator[Row]:
    for index in indices:
        with contextlib.suppress(NotFound):
            task = controller.task(job, index)
            if task.state in ("queued", "running") or _ended_since(task.ended_at, since):
                yield Row(job, task.state, task, held=index in job.held_tasks)


def _ended_since(ended_at: float | None, since: float | None) -> bool:
    """Tasks that were cancelled before they were given out have no time of ending until their job has."""
    return since is not None and (ended_at is None or ended_at >= since)


def _unrecorded_and_unfinished(job: Job, entry: OpenJob | None, since: float | None) -> Iterator[Row]:
    if job.skipped and _ended_since(job.ended_at, since):
        yield Row(job, "cancelled", runs=_joined(job.skipped))
    if entry is None:
        return
    untried: dict[bool, Runs] = {False: list(job.fresh), True: []}
    for task in (*entry.live.values(), *(entry.again or {}).values(), *entry.held.values()):
        held = task.index in job.held_tasks
        if job.spec.array and all(attempt.phase == "prefilled" for attempt in task.attempts):
            untried[held].append((task.index, task.index + 1, 1))
        else:
            yield Row(job, task.state, task, held=held)
    yield from (Row(job, "queued", runs=_joined(runs), held=held) for held, runs in untried.items() if runs)


def _joined(runs: Runs) -> Runs:
    """Join neighbouring indices. No new step is found among them, since submitit cannot read one."""
    joined: Runs = []
    for start, stop, step in sorted(runs):
        if joined and joined[-1][1:] == (start, 1) and step == 1:
            start = joined.pop()[0]
        joined.append((start, stop, step))
    return joined
