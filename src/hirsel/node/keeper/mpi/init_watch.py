"""This module notices ranks, and tasks of steps, that wait in `MPI_Init` for a peer that does not come.

A peer may merely be slow, so the job is only warned, unless `--stall-after` says how long is too long.
"""

from __future__ import annotations

from hirsel.model.messages import Warned
from hirsel.model.mpi import STEP_WAITS_IN_INIT, WAITS_IN_INIT
from hirsel.model.records import StopRequest
from hirsel.model.units import format_duration
from hirsel.node.keeper.mpi.worlds import World, Worlds
from hirsel.node.keeper.supervisor import Supervisor
from hirsel.node.launch.protocol import clock

_WARN_AFTER = 60.0
_WARNINGS = (WAITS_IN_INIT, STEP_WAITS_IN_INIT)


def check_init_waits(worlds: Worlds, supervisor: Supervisor) -> list[Warned]:
    """Warn of or stop each attempt that waits, and return the warnings. An empty one takes back the last.

    It needs no deadline of its own, since each world wakes the keeper every second.
    """
    news = []
    for ticket, own in _worlds_by_attempt(worlds, supervisor).items():
        if not (ranks := supervisor.of_ticket(ticket)) or (first := ranks[0]).halt or first.frozen_at:
            continue
        since = min(filter(None, (world.initializing_since for world in own)), default=None)
        waited = 0.0 if since is None else clock() - since - first.frozen_for
        limit = first.start.stall_after
        is_late = waited > (min(_WARN_AFTER, limit / 2) if limit else _WARN_AFTER)
        if is_late != (first.warning in _WARNINGS):
            text = WAITS_IN_INIT if ticket in worlds.by_ticket else STEP_WAITS_IN_INIT
            first.warning = text if is_late else ""
            news.append(Warned(ticket, first.warning))
        if limit and waited > limit:
            reason = f"it stalled for {format_duration(limit)} in MPI_Init"
            supervisor.stop(ranks, StopRequest("stall", reason, min(first.grace, limit)))
    return news


def _worlds_by_attempt(worlds: Worlds, supervisor: Supervisor) -> dict[int, list[World]]:
    """Return the worlds by ticket. An attempt whose step ended while it waited is listed with none."""
    found = {ticket: [world] for ticket, world in worlds.by_ticket.items()}
    for world in worlds.of_steps:
        assert world.go is not None
        found.setdefault(world.go.ticket, []).append(world)
    for rank in supervisor.running:
        if rank.warning == STEP_WAITS_IN_INIT:
            found.setdefault(rank.key[0], [])
    return found
