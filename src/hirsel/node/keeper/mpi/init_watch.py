"""This module notices ranks that wait in `MPI_Init` for a peer that does not come.

A peer may merely be slow, so the job is only warned, unless `--stall-after` says how long is too long.
"""

from __future__ import annotations

from hirsel.model.messages import Warned
from hirsel.model.mpi import WAITS_IN_INIT
from hirsel.model.records import StopRequest
from hirsel.model.units import format_duration
from hirsel.node.keeper.mpi.worlds import Worlds
from hirsel.node.keeper.supervisor import Supervisor
from hirsel.node.launch.protocol import clock

_WARN_AFTER = 60.0


def check_init_waits(worlds: Worlds, supervisor: Supervisor) -> list[Warned]:
    """Warn of or stop each world that waits, and return the warnings. An empty one takes back the last.

    It needs no deadline of its own, since each world wakes the keeper every second.
    """
    news = []
    for ticket, world in worlds.by_ticket.items():
        if not (ranks := supervisor.of_ticket(ticket)) or (first := ranks[0]).halt or first.frozen_at:
            continue
        since, limit = world.initializing_since, world.start.stall_after
        waited = 0.0 if since is None else clock() - since - first.frozen_for
        is_late = waited > (min(_WARN_AFTER, limit / 2) if limit else _WARN_AFTER)
        if is_late != (first.warning == WAITS_IN_INIT):
            first.warning = WAITS_IN_INIT if is_late else ""
            news.append(Warned(ticket, first.warning))
        if limit and waited > limit:
            reason = f"it stalled for {format_duration(limit)} in MPI_Init"
            supervisor.stop(ranks, StopRequest("stall", reason, min(first.grace, limit)))
    return news
