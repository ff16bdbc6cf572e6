"""These handlers show the pool, and administer its nodes and cards."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterator
from urllib.parse import unquote

from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.controller.views.nodes import findings as findings_view
from hirsel.controller.views.nodes import pool_status
from hirsel.controller.views.reservations import maintenance_view
from hirsel.model.errors import BadRequest, NotFound, Unavailable, did_you_mean
from hirsel.model.gpus.cards import selects
from hirsel.model.jobs.options import check_names, parse_text
from hirsel.model.messages import ClearFault
from hirsel.model.records import Maintenance
from hirsel.model.text import first_of, quoted
from hirsel.model.times import parse_time
from hirsel.scheduling.policy.booking import bad_cards
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state import events
from hirsel.scheduling.state.pool_state import PoolView
from hirsel.transport.http_server import Call


def node_named(controller: Controller, name: str) -> NodeLedger:
    name, nodes = unquote(name), {node.name: node for node in controller.pool.state.members()}
    if name not in nodes:
        raise NotFound(f"there is no node {quoted(name)}{did_you_mean(name, sorted(nodes))}")
    return nodes[name]


async def status(controller: Controller, call: Call) -> View:
    return pool_status(controller)


async def findings(controller: Controller, call: Call) -> View:
    return {"findings": findings_view(controller)}


async def clear(controller: Controller, call: Call) -> View:
    selector, name = str(call.fields.get("card")), call.fields.get("node")
    nodes = [node_named(controller, str(name))] if name else controller.pool.state.members()
    found = [(node, card) for node in nodes for card in node.record.cards if selects(selector, card)]
    if not found:
        raise NotFound(f"there is no card {quoted(selector)}; `hirsel status` lists them")
    if len(found) > 1:
        raise BadRequest(f"{quoted(selector)} matches {len(found)} cards; give its UUID, or add --node")
    node, card = found[0]
    if node.keeper is None:
        raise Unavailable(f"node {node.name} is {node.state}")
    controller.order(node.id, ClearFault(card.uuid))
    deadline = asyncio.get_running_loop().time() + 5
    while True:
        now = next((other for other in node.record.cards if other.uuid == card.uuid), None)
        if now is None or now.healthy or asyncio.get_running_loop().time() > deadline:
            return {"node": node.name, "uuid": card.uuid, "problem": now and now.problem}
        await asyncio.sleep(0.05)


async def drain(controller: Controller, call: Call) -> View:
    check_names(call.fields, ("at", "until", "reason"))
    node, now = node_named(controller, call.target), controller.clock.now()
    at, until, reason = map(call.fields.get, ("at", "until", "reason"))
    start = None if at is None else parse_time(at, "--at", now)
    end = None if until is None else parse_time(until, "--until", now, after=start)
    asked = Maintenance(start, end, None if reason is None else parse_text(reason, "--reason"))
    controller.apply_and_commit(events.Drained(node.id, True, asked))
    warnings = list(_drain_warnings(controller.view, node))
    return _changed(node) | {"maintenance": maintenance_view(node), "warnings": warnings}


def _drain_warnings(state: PoolView, node: NodeLedger) -> Iterator[str]:
    for each in state.calendar.reservations.values():
        if any(card.node == node.id for card in bad_cards(state, each)):
            yield f"reservation {each.name} has cards there, and no others are free to take their place"
    if node.record.maintenance and (start := node.record.maintenance.start):
        late = (grant.holder for grant in node.holdings.values() if (grant.end or math.inf) > start)
        if doomed := sorted({job.id for job in late if not job.spec.requeue}):
            yield f"these jobs have --no-requeue, and fail if they still run then: {first_of(doomed)}"
        if node.loans:
            yield f"leases are not ended: {first_of(sorted({lease.who for lease in node.loans.values()}))}"


async def resume(controller: Controller, call: Call) -> View:
    node = node_named(controller, call.target)
    controller.apply_and_commit(events.Drained(node.id, False))
    return _changed(node)


async def dead(controller: Controller, call: Call) -> View:
    node = node_named(controller, call.target)
    controller.apply_and_commit(events.DeclaredDead(node.id))
    return _changed(node)


def _changed(node: NodeLedger) -> View:
    jobs = sorted({holding.job for holding in node.holdings.values()})
    return {"name": node.name, "state": node.state, "jobs": [str(job) for job in jobs]}
