"""This module tells nodes when an attached submitter has gone, so that logs are no longer kept for it.

A node cuts nothing that the submitter has yet to read, and makes a rank wait if need be. It does so until it
is told otherwise, so that an outage of the controller loses the submitter nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter

from tornado.iostream import IOStream

from hirsel.controller.controller import Controller
from hirsel.model.errors import NotFound, Unavailable
from hirsel.model.messages import ReleaseLogs
from hirsel.model.records import Job
from hirsel.model.revisions import OUTPUT_REVISION

_INTERVAL = 2.0
_RECONNECT_INTERVALS = 5
"""A submitter has this many intervals in which to connect again."""


def note_reader(controller: Controller, job: Job, stream: IOStream, rank: int = -1) -> None:
    if job.spec.attached:
        controller.readers.setdefault(job.id, {})[stream] = rank


async def release(controller: Controller, job: Job) -> None:
    """Release a job's logs now that all of them have been read, and wait until its nodes have cut them."""
    command = controller.store.command(job.id)
    for node in _nodes(controller, job):
        with contextlib.suppress(Unavailable):
            await controller.sessions.ask(node, lambda n: ReleaseLogs(n, job.id, command.tag, command.user))


async def release_unread(controller: Controller) -> None:
    """Keep releasing the logs that nobody reads, since tasks that start later hold theirs too."""
    absences = Counter[int]()
    while True:
        await asyncio.sleep(_INTERVAL)
        state = controller.pool.state
        running = {task.job for task in state.tickets.values() if state.jobs[task.job].job.spec.attached}
        earlier, absences = absences, Counter[int]()
        for job in running | controller.readers.keys():
            streams = {
                each: rank for each, rank in controller.readers.pop(job, {}).items() if not each.closed()
            }
            absences[job] = 0 if streams else earlier[job] + 1
            if absences[job] <= _RECONNECT_INTERVALS:
                controller.readers[job] = streams
            if absences[job] > _RECONNECT_INTERVALS:
                _order_release(controller, job, None)
            elif (rank := max(streams.values(), default=-1)) >= 0:
                _order_release(controller, job, rank)


def _order_release(controller: Controller, job_id: int, spared_rank: int | None) -> None:
    with contextlib.suppress(NotFound):
        nodes, command = _nodes(controller, controller.job(job_id)), controller.store.command(job_id)
        order = ReleaseLogs(0, job_id, command.tag, command.user, spared_rank)
        controller.sessions.send((node, order) for node in nodes)


def _nodes(controller: Controller, job: Job) -> list[str]:
    nodes = controller.pool.state.nodes
    return [
        node for node in job.nodes if node in nodes and nodes[node].record.info.revision >= OUTPUT_REVISION
    ]
