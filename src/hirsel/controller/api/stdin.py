"""These handlers pass a submitter's standard input to rank 0, and close it when the submitter has gone."""

from __future__ import annotations

import asyncio
import time

from tornado.iostream import IOStream

from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.jobs.request_fields import parse_terminal
from hirsel.model.messages import Feed
from hirsel.transport.http_server import Call

_RECONNECT_TIMEOUT = 10.0
"""Input stays open this long with no client, which may be reconnecting to a restarted controller."""


class StdinHandlers:
    """The handler for standard input, which remembers the connection that feeds each job."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._feeders: dict[int, IOStream] = {}

    async def feed(self, call: Call) -> View:
        """Pass input on. Answer with how much the rank has taken, or `None` once it takes no more."""
        controller, job_id = self._controller, parse_ref(call.target).job
        data = call.data()
        offset, last = call.integer("offset", 0), call.flag("last")
        if (size := parse_terminal(call.fields.get("size"))) is None:
            self._feeders[job_id] = call.stream
        while (job := controller.job(job_id)).spec.stdin and not job.outcome:
            attempts = controller.task(job, 0).attempts
            if attempts and attempts[0].ended_at is not None:
                break
            if attempts and (first := attempts[0]).ranks[0].pid is not None:
                node = first.ranks[0].place.node
                fed = await controller.sessions.ask(
                    node, lambda n: Feed(n, first.ticket, offset, data, last, size)
                )
                controller.wake(job_id)
                return {"offset": fed.offset}
            await controller.wait_for_change(job_id, 60)
        return {"offset": None}

    async def close_abandoned(self) -> None:
        """End the input of each job that nobody feeds any more."""
        alone_since: dict[int, float] = {}
        while True:
            await asyncio.sleep(2)
            state, now = self._controller.pool.state, time.monotonic()
            self._feeders = {job: stream for job, stream in self._feeders.items() if not stream.closed()}
            alone = [
                task
                for task in state.tickets.values()
                if state.jobs[task.job].job.spec.stdin and task.job not in self._feeders
            ]
            alone_since = {task.job: alone_since.get(task.job, now) for task in alone}
            for task in alone:
                if now - alone_since[task.job] > _RECONNECT_TIMEOUT:
                    alone_since[task.job] = now
                    attempt = task.attempt
                    self._controller.order(attempt.ranks[0].place.node, Feed(0, attempt.ticket, 0, b"", True))
