"""This module keeps what a node says of its ranks' RAM and CPU use, and warns jobs that are over `--mem`.

The node itself stops jobs, since that cannot wait for the controller.
"""

from __future__ import annotations

from collections.abc import Iterable

from hirsel.model.messages import RankUse
from hirsel.model.records import Attempt
from hirsel.model.units import format_apart
from hirsel.scheduling.lifecycle.overruns import warn
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.pool_state import PoolState

_SUBJECT = "ram"
_CONSEQUENCES = {
    "protect": "; it may be stopped if node {} runs short",
    "stop": "; node {} stops a job that stays over",
    "warn": "",
}


def on_rank_usage(state: PoolState, node: NodeLedger, usage: Iterable[RankUse]) -> None:
    node.rank_usage = {}
    for use in usage:
        task = state.tickets.get(use.ticket)
        ranks = task.attempt.ranks if task else []
        if task is None or not 0 <= use.rank < len(ranks) or ranks[use.rank].place.node != node.id:
            continue
        node.rank_usage[use.ticket, use.rank] = use
        asked = requested_ram(task.attempt, use.rank)
        if 0 < asked < use.peak_ram_bytes and _SUBJECT not in task.attempt.warnings:
            used, requested = format_apart(use.peak_ram_bytes, asked)
            who = f"rank {use.rank}" if len(ranks) > 1 and not ranks[-1].vacant else "it"
            then = _CONSEQUENCES.get(node.record.info.mem_overrun, "").format(node.name)
            warn(state, task, _SUBJECT, f"{who} went over its --mem of {requested}, to {used}{then}")


def requested_ram(attempt: Attempt, number: int) -> int:
    """Return the RAM that a rank may use. A launcher answers for every place on its node."""
    place = attempt.ranks[number].place
    if not attempt.ranks[-1].vacant:
        return place.memory_bytes
    return sum(rank.place.memory_bytes for rank in attempt.ranks if rank.place.node == place.node)
