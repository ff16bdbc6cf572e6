"""The overview holds the pool's totals and one page of its nodes, however large the pool is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View, view_of
from hirsel.controller.views.leases import offering_views
from hirsel.controller.views.nodes import heading, node_view
from hirsel.controller.views.recovery import unknown_ranks
from hirsel.controller.views.slices import free_bytes, slices_by_card
from hirsel.model.units import format_duration, format_size
from hirsel.scheduling.lifecycle.idle_usage import idle_slices
from hirsel.scheduling.resources.ledger import NodeLedger

_MOST_ALERTS = 20
_MOST_WAITING = 8


def overview(controller: Controller, find: str, offset: int, limit: int) -> View:
    state = controller.view
    nodes = sorted(state.members(), key=lambda node: node.name)
    found = [node for node in nodes if not find or _mentions(controller, node, find.casefold())]
    troubles = (_troubles(node) for node in nodes)
    idlers = (_idlers(controller, node) for node in nodes if idle_slices(state, node))
    alerts = list(islice(chain.from_iterable(chain(troubles, idlers)), _MOST_ALERTS + 1))
    return heading(controller) | {
        "now": controller.clock.now(),
        "totals": _totals(nodes),
        "offerings": offering_views(state, by_node=False),
        "alerts": alerts[:_MOST_ALERTS],
        "more_alerts": len(alerts) > _MOST_ALERTS,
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


def _mentions(controller: Controller, node: NodeLedger, text: str) -> bool:
    words = [node.name, node.state, *(f"{key}={value}" for key, value in node.record.info.labels.items())]
    words += [card.model for card in node.record.cards]
    if any(text in word.casefold() for word in words):
        return True
    slices = chain(*slices_by_card(controller.view, node, controller.pods.on(node.id)).values())
    return any(text in f"{each['name']}\n{each['user'] or ''}".casefold() for each in slices)


def _alert(kind: str, node: NodeLedger, card: int | None, text: str, job: str | None = None) -> View:
    return {"kind": kind, "node": node.name, "card": card, "job": job, "text": text}


def _troubles(node: NodeLedger) -> Iterator[View]:
    if node.state == "stopped":
        yield _alert("closed", node, None, "it was stopped; `hirsel up` there starts it")
        return
    if node.keeper is None:
        yield _alert("lost", node, None, "it does not answer")
        return
    if node.obstacle:
        yield _alert("closed", node, None, f"it {node.obstacle}")
    elif node.record.maintenance:
        yield _alert("closed", node, None, f"it will be drained{node.plan_in_words}")
    if ranks := unknown_ranks(node):
        yield _alert("unknown", node, None, f"it {ranks}")
    for card in node.record.cards:
        if card.problem:
            yield _alert("unhealthy", node, card.index, card.problem)


def _idlers(controller: Controller, node: NodeLedger) -> Iterator[View]:
    slices = slices_by_card(controller.view, node, controller.pods.on(node.id))
    for card in node.record.cards:
        for each in slices[card.uuid]:
            if each["idle_seconds"] is not None:
                who = f"{each['holder']} {each['name']}".removeprefix("other ")
                if each["job"]:
                    who = f"job {each['job']} ({each['name']}, {each['user']})"
                size, span = format_size(each["memory_bytes"]), format_duration(each["idle_seconds"])
                text = f"{who} has left {size} unused for {span}"
                yield _alert("idle", node, card.index, text, each["job"])


def _first_waiting(controller: Controller) -> list[int]:
    """Return the jobs that have holds, and then the oldest that wait."""
    state = controller.view
    waiting = (id for id, entry in state.jobs.items() if entry.has_tasks_to_give)
    with_holds = (hold.job for hold in state.plan.holds if hold.job in state.jobs)
    first = chain(islice(with_holds, _MOST_WAITING), islice(waiting, _MOST_WAITING))
    return list(dict.fromkeys(first))[:_MOST_WAITING]
