"""The overview holds the pool's totals and one page of its nodes, however large the pool is."""

from __future__ import annotations

from itertools import chain, islice

from hirsel.controller.controller import Controller
from hirsel.controller.views.alerts import alerts_of
from hirsel.controller.views.jobs import View, view_of
from hirsel.controller.views.leases import offering_views
from hirsel.controller.views.nodes import heading, node_view
from hirsel.controller.views.reservations import next_reservation
from hirsel.controller.views.slices import free_bytes, kept_bytes, slices_by_card
from hirsel.scheduling.resources.card_usage import CardAccount
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.pool_state import PoolView

_MOST_WAITING = 8


def overview(controller: Controller, find: str, offset: int, limit: int, most_alerts: int) -> View:
    state = controller.view
    nodes = sorted(state.members(), key=lambda node: node.name)
    words = find.casefold().split()
    found = [node for node in nodes if not words or _mentions(controller, node, words)]
    alerts_found, alerts = alerts_of(controller, nodes, most_alerts)
    return heading(controller) | {
        "now": controller.clock.now(),
        "totals": _totals(nodes) | {"kept_bytes": _kept(state)},
        "offerings": offering_views(state, by_node=False),
        "alerts": alerts,
        "more_alerts": alerts_found > most_alerts,
        "alerts_found": alerts_found,
        "waiting_found": len([x for x in state.jobs.values() if x.has_tasks_to_give]),
        "waiting": [view_of(controller, controller.job(job)) for job in _first_waiting(controller)],
        "nodes_found": len(found),
        "nodes": [node_view(controller, node) for node in found[offset : offset + limit]],
    }


def _totals(nodes: list[NodeLedger]) -> View:
    cards = simulated = unhealthy = memory = leased = used = foreign = free = 0
    for node in nodes:
        for account in node.accounts():
            card = account.card
            cards += 1
            simulated += card.simulated
            unhealthy += not card.healthy
            memory += card.memory_bytes
            leased += account.leased_bytes
            if node.keeper is not None:
                used += card.used_bytes or 0
                foreign += account.foreign_bytes
        for account in _with_room(node):
            free += free_bytes(node, account)
    return {
        "nodes": len(nodes),
        "nodes_lost": sum(node.state == "lost" for node in nodes),
        "cards": cards,
        "cards_simulated": simulated,
        "cards_unhealthy": unhealthy,
        "memory_bytes": memory,
        "leased_bytes": leased,
        "used_bytes": used,
        "foreign_bytes": foreign,
        "free_bytes": free,
    }


def _kept(state: PoolView) -> int:
    held = (state.nodes[id] for id in {id for hold in state.plan.holds for id in hold.by_node})
    return sum(kept_bytes(state, node, account) for node in held for account in _with_room(node))


def _with_room(node: NodeLedger) -> list[CardAccount]:
    return [each for each in node.accounts() if each.leased_bytes < each.card.memory_bytes]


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
    ids += [booked["id"] for card in cards if (booked := next_reservation(state, node, card.uuid))]
    folded = {id.casefold() for id in ids}
    return all(word in text or word in folded for word in words)


def _first_waiting(controller: Controller) -> list[int]:
    """Return the jobs that have holds, and then the oldest that wait."""
    state = controller.view
    waiting = (id for id, entry in state.jobs.items() if entry.has_tasks_to_give)
    with_holds = (hold.job for hold in state.plan.holds if hold.job in state.jobs)
    first = chain(islice(with_holds, _MOST_WAITING), islice(waiting, _MOST_WAITING))
    return list(dict.fromkeys(first))[:_MOST_WAITING]
