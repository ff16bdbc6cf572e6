"""These handlers make a backup, and deal with what a restore leaves to an administrator."""

from __future__ import annotations

import asyncio
import threading
from pathlib import Path

from hirsel.controller.api.pool import node_named
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.home.layout import Home
from hirsel.model.errors import Unavailable
from hirsel.scheduling.state import events
from hirsel.transport.http_server import Call, Document

_ONE_AT_A_TIME = threading.Lock()
"""Each requested backup deletes the one before it, which must have been read by then."""


async def backup(controller: Controller, call: Call) -> Document:
    controller.store.database.check_in_place()
    return Document("application/octet-stream", await asyncio.to_thread(_make, controller.home))


def _make(home: Home) -> bytes:
    from hirsel.controller.store.archive import back_up

    with _ONE_AT_A_TIME:
        return Path(back_up(home, "requested", 1)).read_bytes()


async def resume(controller: Controller, call: Call) -> View:
    jobs = sorted(id for id, entry in controller.view.jobs.items() if entry.job.restored)
    controller.apply_and_commit(events.RestoredResumed())
    return {"resumed": list(map(str, jobs))}


async def end_unknown(controller: Controller, call: Call) -> View:
    node = node_named(controller, call.target)
    if node.keeper is None:
        raise Unavailable(f"node {node.name} is lost")
    controller.apply_and_commit(events.UnknownEnded(node.id, f"it was ended by {call.caller.name}"))
    jobs = sorted({holding.job for holding in node.holdings.values()})
    return {"name": node.name, "state": node.state, "jobs": list(map(str, jobs))}
