"""This handler serves a job's table of results, a page at a time."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator

import msgspec

from hirsel.controller.controller import Controller
from hirsel.controller.views.sweeps import ResultRows
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.jobs.options import check_names
from hirsel.model.records import Job, Task
from hirsel.transport.http_server import Call, Document

_PAGE = 10_000
_PAGE_BYTES = 8 * 2**20
"""A page ends with the batch of rows that takes it past this."""
_BATCH = 100


async def results(controller: Controller, call: Call) -> Document:
    """Encode the rows as they are made, which both measures the page and is what makes a long one quick."""
    check_names(call.fields, ("after", "limit"))
    after, left = call.integer("after", -1), call.integer("limit", _PAGE, 1, _PAGE)
    job, one = controller.resolve(parse_ref(call.target))
    tasks = _tasks(controller, job, after) if one is None else iter([one] if one.index > after else [])
    rows, encoded = ResultRows(controller, job), bytearray()
    while len(encoded) < _PAGE_BYTES and (batch := list(itertools.islice(tasks, min(_BATCH, left)))):
        encoded += b"," + msgspec.json.encode(list(map(rows.of, batch)))[1:-1]
        after, left = batch[-1].index, left - len(batch)
    page = {
        "total": job.size if one is None else 1,
        "parameters": rows.parameter_names,
        "results": msgspec.Raw(b"[%s]" % encoded[1:]),
        "next": None if next(tasks, None) is None else after,
    }
    return Document("application/json", msgspec.json.encode(page))


def _tasks(controller: Controller, job: Job, after: int) -> Iterator[Task]:
    """Yield the tasks in order, with those that have no record. A running one is ahead of the store."""
    live = entry.live if (entry := controller.view.jobs.get(job.id)) else {}

    def recorded(after: int) -> Iterator[Task]:
        while batch := controller.store.tasks(job.id, None, after, _BATCH):
            yield from [live.get(task.index, task) for task in batch] if live else batch
            after = batch[-1].index

    fresh = (Task(job=job.id, index=index) for index in array_indices.each(job.fresh, after))
    skipped = (Task(job=job.id, index=x, state="cancelled") for x in array_indices.each(job.skipped, after))
    return heapq.merge(recorded(after), fresh, skipped, key=lambda task: task.index)
