"""These views show the RAM, CPU and processes that running jobs use, from their nodes' latest readings."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from hirsel.model.messages import RankUse
from hirsel.model.records import Attempt
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.pool_state import PoolView


def readings_of(state: PoolView, attempt: Attempt) -> dict[int, RankUse]:
    """Return the reading of each rank that still runs on a node that answers."""
    nodes = ((at, state.nodes[rank.place.node]) for at, rank in enumerate(attempt.ranks) if not rank.exit)
    return {
        at: use for at, node in nodes if node.keeper and (use := node.rank_usage.get((attempt.ticket, at)))
    }


def live_view(readings: Iterable[RankUse]) -> dict[str, Any] | None:
    if not (uses := list(readings)):
        return None
    return {
        "ram_bytes": sum(use.ram_bytes for use in uses),
        "cpus": sum(use.millicpus for use in uses) / 1000,
        "processes": sum(use.processes for use in uses),
    }


def jobs_on(state: PoolView, node: NodeLedger) -> list[dict[str, Any]]:
    """List what each running job or task uses of a node, the one with the most RAM first."""
    by_ticket: dict[int, list[RankUse]] = {}
    for use in node.rank_usage.values() if node.keeper else ():
        if (task := state.tickets.get(use.ticket)) and not task.attempt.ranks[use.rank].exit:
            by_ticket.setdefault(use.ticket, []).append(use)
    views = []
    for ticket, uses in by_ticket.items():
        task = state.tickets[ticket]
        job = state.jobs[task.job].job
        places = [rank.place for rank in task.attempt.ranks if rank.place.node == node.id]
        views.append(
            {
                "id": str(job.id) if job.spec.array is None else f"{job.id}.{task.index}",
                "name": job.spec.name,
                "user": job.user,
                "leased_cpus": sum(place.millicpus for place in places) / 1000,
                "leased_memory_bytes": sum(place.memory_bytes for place in places),
            }
            | (live_view(uses) or {})
        )
    return sorted(views, key=lambda view: -view["ram_bytes"])
