"""A tether is the connection that a tied job's submitter keeps open. The job is cancelled when it closes."""

from __future__ import annotations

import asyncio
import time

from hirsel.controller.api.attached import note_reader
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.scheduling.state import events
from hirsel.transport.http_server import Call

_RECONNECT_TIMEOUT = 2.5
"""A submitter whose connection has closed has this many seconds in which to make another."""
_FIRST_CONNECT_TIMEOUT = 30.0
"""A submitter has this long to make its first connection, or to find a controller that has restarted."""


async def tether(controller: Controller, call: Call) -> View:
    """Take this connection as the sign that the submitter is there."""
    if (job := parse_ref(call.target).job) in controller.tethers:
        controller.tethers[job] = call.stream
    note_reader(controller, controller.job(job), call.stream)
    return {}


async def cancel_untethered(controller: Controller) -> None:
    loose_since: dict[int, float] = {}
    while True:
        await asyncio.sleep(1)
        jobs, now = controller.pool.state.jobs, time.monotonic()
        tethers = controller.tethers = {job: to for job, to in controller.tethers.items() if job in jobs}
        loose_since = {job: loose_since.get(job, now) for job, to in tethers.items() if not to or to.closed()}
        for job, since in loose_since.items():
            if now - since >= (_RECONNECT_TIMEOUT if tethers[job] else _FIRST_CONNECT_TIMEOUT):
                del tethers[job]
                controller.apply(events.Cancelled(job, reason="the command that it was tied to has ended"))
