"""Passes a submitter's standard input to rank 0, and closes it if the submitter goes away."""

from __future__ import annotations

import asyncio
import base64
import time

from tornado.iostream import IOStream

from hirsel.controller.api.http import Call, Route
from hirsel.controller.api.jobs import JOB
from hirsel.controller.controller import Controller
from hirsel.controller.views import View
from hirsel.model.errors import BadRequest
from hirsel.model.messages import Feed
from hirsel.model.refs import parse_ref

_PATIENCE = 10.0
"""How long input stays open with no feeder, which may be finding a restarted controller."""


class StdinRoutes:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._feeders: dict[int, IOStream] = {}

    def routes(self) -> list[Route]:
        return [("POST", JOB + "/stdin", self.feed)]

    async def feed(self, call: Call) -> View:
        """Answers with how much the rank has taken, or `None` once it takes no more."""
        controller, job_id = self._controller, parse_ref(call.target).job
        try:
            data = base64.b64decode(call.fields.get("data", ""), validate=True)
        except (ValueError, TypeError):
            raise BadRequest("data must be base64") from None
        offset, last = call.integer("offset", 0), call.flag("last")
        self._feeders[job_id] = call.stream
        while (job := controller.job(job_id)).spec.stdin and not job.outcome:
            attempts = controller.task(job, 0).attempts
            if attempts and attempts[0].ended_at is not None:
                break
            if attempts and (first := attempts[0]).ranks[0].pid is not None:
                node = first.ranks[0].place.node
                fed = await controller.sessions.ask(node, lambda n: Feed(n, first.ticket, offset, data, last))
                return {"offset": fed.offset}
            await controller.change(job_id, 60)
        return {"offset": None}

    async def close_abandoned(self) -> None:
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
                if now - alone_since[task.job] > _PATIENCE:
                    alone_since[task.job] = now
                    attempt = task.attempt
                    self._controller.order(attempt.ranks[0].place.node, Feed(0, attempt.ticket, 0, b"", True))
