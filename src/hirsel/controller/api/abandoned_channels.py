"""This module closes the channels, and ends the steps, whose clients have gone without a word."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter

from msgspec.structs import replace

from hirsel.controller.api.channels import RankOf, ask
from hirsel.controller.api.steps import end_step
from hirsel.controller.controller import Controller
from hirsel.home.background_tasks import BackgroundTasks
from hirsel.model.channels import Close
from hirsel.model.errors import HirselError
from hirsel.model.records import Task
from hirsel.model.steps import channel_name

_COMMAND_TIMEOUT, _STEP_TIMEOUT = 5, 15
"""A client whose connection has closed has this many seconds in which to make another."""
_RESTART_TIMEOUT = 120
"""A step's client has this long to find a new controller, as it may first wait for the old one's answer."""


async def close_abandoned_channels(controller: Controller) -> None:
    """Count the seconds of each client's absence, but none while a node of its job is away."""
    store, clients, background = controller.steps, controller.channel_clients, BackgroundTasks()
    for step in store.all_running():
        clients.setdefault((step.ticket, channel_name(step.number)), None)
    absences = Counter[tuple[int, str]]()
    while True:
        await asyncio.sleep(1)
        earlier, absences, ended = absences, Counter(), set()
        for key, stream in list(clients.items()):
            if stream and not stream.closed():
                continue
            if (task := controller.pool.state.tickets.get(key[0])) is None:
                del clients[key]
                ended.add(key[0])
            elif not all(rank.place.node in controller.sessions.by_node for rank in task.attempt.ranks):
                clients[key] = None  # the client may be on that node, and be slow to come back
            else:
                absences[key] = earlier[key] + 1
                timeout = _STEP_TIMEOUT if key[1].startswith("step") else _COMMAND_TIMEOUT
                if absences[key] >= (timeout if stream else _RESTART_TIMEOUT):
                    del clients[key]
                    background.start(_close(controller, task, key[1]))
        if ended and (steps := [step for step in store.all_running() if step.ticket in ended]):
            with contextlib.suppress(HirselError):
                store.save(*(replace(step, ended_at=controller.clock.now()) for step in steps))


async def _close(controller: Controller, task: Task, name: str) -> None:
    attempt = task.attempt
    try:
        for step in controller.steps.running(task.job, attempt.ticket):
            if channel_name(step.number) == name:
                await end_step(controller, task, step)
                return
        ranks = (RankOf(task, attempt, number) for number in range(len(attempt.ranks)))
        await asyncio.gather(*(ask(controller, rank, name, Close()) for rank in ranks))
    except HirselError:  # as on a full disk. Other steps may be waiting for this one, so it is tried again
        controller.channel_clients.setdefault((attempt.ticket, name), None)
