"""This module ends the running jobs, so that the controller may stop."""

from __future__ import annotations

import asyncio

from hirsel.controller.controller import Controller
from hirsel.model.errors import Conflict
from hirsel.model.text import counted, first_of
from hirsel.scheduling.state import events

_FORCED = "it was cancelled by `hirsel down --force`"
_FOLLOWER_DELAY = 0.3
"""Clients that follow a cancelled job get this many seconds to read how it ended."""


async def wind_down(controller: Controller, force: bool, grace: float | None) -> list[int]:
    """Start nothing more, and return the jobs that had to be cancelled. Queued jobs stay queued."""
    state = controller.view
    running = sorted({task.job for task in state.tickets.values()})
    unknown = {node.id: node.unknown_running() for node in state.members() if node.keeper}
    if not force and (names := [each.name for attempts in unknown.values() for each in attempts]):
        raise Conflict(
            f"the pool still runs ranks that the store does not know ({first_of(names)})\n"
            "--force ends them, and --keep-jobs stops the pool and leaves them running."
        )
    if running and not force:
        raise Conflict(
            f"the pool still runs {counted(len(running), 'job')} ({first_of(running)})\n"
            "--force cancels them, and --keep-jobs stops the pool and leaves them running."
        )
    controller.apply_and_commit(events.Closing())
    for job in running:
        controller.apply_and_commit(events.Cancelled(job, None, _FORCED, grace))
    for node in filter(unknown.get, unknown):
        controller.apply_and_commit(events.UnknownEnded(node, _FORCED, grace))
    while _has_reachable_ranks(controller):
        await controller.wait_for_change(None, 1.0)
    while any(node.keeper and node.unknown_running() for node in controller.view.members()):
        await asyncio.sleep(0.1)
    if running:
        await asyncio.sleep(_FOLLOWER_DELAY)
    return running


def _has_reachable_ranks(controller: Controller) -> bool:
    state = controller.view
    ranks = (rank for task in state.tickets.values() for rank in task.attempt.ranks)
    return any(rank.exit is None and state.nodes[rank.place.node].keeper for rank in ranks)
