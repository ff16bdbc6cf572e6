"""The overview holds the pool's totals and one page of its nodes, however large the pool is."""

from __future__ import annotations

from collections import Counter
from itertools import chain, islice

from hirsel.controller.controller import Controller
from hirsel.controller.views.alerts import alerts_of
from hirsel.controller.views.jobs import View, view_of
from hirsel.controller.views.leases import offering_views
from hirsel.controller.views.nodes import heading, node_view
from hirsel.controller.views.slices import free_bytes, kept_bytes, slices_by_card
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.pool_state import PoolView

_MOST_WAITING = 8


def overview(controller: Controller, find: str, offset: int, limit: int, most_alerts: int) -> View:
    state = controller.view
    nodes = sorted(state.members(), key=lambda node: node.name)
    words = find.casefold().split()
    found = [node for node in nodes if not words or _mentions(controller, node, words)]
    alerts = alerts_of(controller, nodes)
    return heading(controller) | {
        "now": controller.clock.now(),
        "totals": _totals(nodes) | {"kept_bytes": _kept(state)},
        "offerings": offering_views(state, by_node=False),
        "alerts": alerts[:most_alerts],
        "more_alerts": len(alerts) > most_alerts,
        "alerts_found": len(alerts),
        "waiting_found": sum(entry.has_tasks_to_give for entry in state.jobs.values()),
        "waiting": [view_of(controller, controller.job(job)) for job in _first_waiting(controller)],
        "nodes_found": len(found),
        "nodes": [node_view(controller, node) for node in found[offset : offset + limit]],
    }


def _totals(nodes: list[NodeLedger]) -> View:
    sums: Counter[str] = Counter()
    for node in nodes:
        up = node.keeper is not None
        sums["nodes_lost"] += node.state == "lost"
        for account in node.accounts():
            card = account.card
            sums["cards"] += 1
            sums["cards_simulated"] += card.simulated
            sums["cards_unhealthy"] += not card.healthy
            sums["memory_bytes"] += card.memory_bytes
            sums["leased_bytes"] += account.leased_bytes
            sums["foreign_bytes"] += up and account.foreign_bytes
            sums["used_bytes"] += up and (card.used_bytes or 0)
            sums["free_bytes"] += free_bytes(node, account)
    counts = ("nodes_lost", "cards", "cards_simulated", "cards_unhealthy")
    sizes = ("memory_bytes", "leased_bytes", "used_bytes", "foreign_bytes", "free_bytes")
    return {"nodes": len(nodes)} | {key: sums[key] for key in (*counts, *sizes)}


def _kept(state: PoolView) -> int:
    held = (state.nodes[id] for id in {id for hold in state.plan.holds for id in hold.by_node})
    return sum(kept_bytes(state, node, account) for node in held for account in node.accounts())


def _mentions(controller: Controller, node: NodeLedger, words: list[str]) -> bool:
    """Say whether each word is part of a name on the node, or is the whole id of something there."""
    state, cards = controller.view, node.record.cards
    names = [node.name, node.state, *(f"{key}={value}" for key, value in node.record.info.labels.items())]
    text = "\n".join([*names, *(card.model for card in cards)]).casefold()
    if not (words := [word for word in words if word not in text]):
        return True
    ids = [*(card.uuid for card in cards), *(external.name for external in node.loans.values())]
    for each in chain(*slices_by_card(state, node, controller.pods.on(node.id)).values()):
        text += f"\n{each['name']}\n{each['user'] or ''}".casefold()
        ids += [each["job"], each["job"].partition(".")[0]] if each["job"] else []
    folded = {id.casefold() for id in ids}
    return all(word in text or word in folded for word in words)


def _first_waiting(controller: Controller) -> list[int]:
    """Return the jobs that have holds, and then the oldest that wait."""
    state = controller.view
    waiting = (id for id, entry in state.jobs.items() if entry.has_tasks_to_give)
    with_holds = (hold.job for hold in state.plan.holds if hold.job in state.jobs)
    first = chain(islice(with_holds, _MOST_WAITING), islice(waiting, _MOST_WAITING))
    return list(dict.fromkeys(first))[:_MOST_WAITING]
