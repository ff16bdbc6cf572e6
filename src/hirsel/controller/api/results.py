"""This handler serves a job's table of results, a page at a time."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator

import msgspec

from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.controller.views.sweeps import parameter_names, result_row
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.jobs.options import check_names
from hirsel.model.records import Job, Task
from hirsel.transport.http_server import Call

_PAGE = 10_000
_PAGE_SIZE = 8 * 2**20
"""A page ends once its rows hold about this many characters."""
_BATCH = 100


async def results(controller: Controller, call: Call) -> View:
    check_names(call.fields, ("after", "limit"))
    after, limit = call.integer("after", -1), call.integer("limit", _PAGE, 1, _PAGE)
    job, one = controller.resolve(parse_ref(call.target))
    command, now = controller.store.command(job.id), controller.clock.now()
    tasks = _tasks(controller, job, after) if one is None else iter([one] if one.index > after else [])
    rows, size = list[View](), 0
    while size < _PAGE_SIZE and (batch := list(itertools.islice(tasks, min(_BATCH, limit - len(rows))))):
        rows += (made := [result_row(controller, job, command, task, now) for task in batch])
        size += len(msgspec.json.encode(made))
        after = batch[-1].index
    return {
        "total": job.size if one is None else 1,
        "parameters": list(parameter_names(command)),
        "results": rows,
        "next": None if next(tasks, None) is None else after,
    }


def _tasks(controller: Controller, job: Job, after: int) -> Iterator[Task]:
    """Yield the tasks in order, with those that have no record. A running one is ahead of the store."""
    live = entry.live if (entry := controller.view.jobs.get(job.id)) else {}

    def recorded(after: int) -> Iterator[Task]:
        while batch := controller.store.tasks(job.id, None, after, _BATCH):
            yield from (live.get(task.index, task) for task in batch)
            after = batch[-1].index

    fresh = (Task(job=job.id, index=index) for index in array_indices.each(job.fresh, after))
    skipped = (Task(job=job.id, index=x, state="cancelled") for x in array_indices.each(job.skipped, after))
    return heapq.merge(recorded(after), fresh, skipped, key=lambda task: task.index)
