"""These handlers pass a submitter's standard input to rank 0, and clean up after one who disconnects."""

from __future__ import annotations

import asyncio
import base64
import time

from tornado.iostream import IOStream

from hirsel.controller.api.attached import note_reader
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.model.errors import BadRequest
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.jobs.request_fields import parse_terminal
from hirsel.model.messages import Feed
from hirsel.scheduling.state import events
from hirsel.transport.http_server import Call

_RECONNECT_TIMEOUT = 10.0
"""Input stays open this long with no client, which may be reconnecting to a restarted controller."""


class StdinHandlers:
    """The handlers for standard input and tethers, with the loops that notice a submitter's going."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._feeders: dict[int, IOStream] = {}

    async def feed(self, call: Call) -> View:
        """Pass input on. Answer with how much the rank has taken, or `None` once it takes no more."""
        controller, job_id = self._controller, parse_ref(call.target).job
        try:
            data = base64.b64decode(call.fields.get("data", ""), validate=True)
        except (ValueError, TypeError):
            raise BadRequest("data must be base64") from None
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

    async def tether(self, call: Call) -> View:
        """Take this connection as a sign that the submitter is there. A tied job ends when it closes."""
        if (job := parse_ref(call.target).job) in self._controller.tethers:
            self._controller.tethers[job] = call.stream
        note_reader(self._controller, self._controller.job(job), call.stream)
        return {}

    async def cancel_untethered(self) -> None:
        controller, loose_since = self._controller, dict[int, float]()
        while True:
            await asyncio.sleep(1)
            jobs, now = controller.pool.state.jobs, time.monotonic()
            tethers = controller.tethers = {job: to for job, to in controller.tethers.items() if job in jobs}
            loose_since = {
                job: loose_since.get(job, now) for job, to in tethers.items() if not to or to.closed()
            }
            for job, since in loose_since.items():
                # After a restart of the controller, a submitter needs time to find it again.
                if now - since >= (_RECONNECT_TIMEOUT / 4 if tethers[job] else 3 * _RECONNECT_TIMEOUT):
                    del tethers[job]
                    controller.apply(
                        events.Cancelled(job, reason="the command that it was tied to has ended")
                    )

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
                if now - alone_since[task.job] > _RECONNECT_TIMEOUT:
                    alone_since[task.job] = now
                    attempt = task.attempt
                    self._controller.order(attempt.ranks[0].place.node, Feed(0, attempt.ticket, 0, b"", True))
