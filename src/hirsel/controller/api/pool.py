"""These handlers show the pool, and administer its nodes and cards."""

from __future__ import annotations

import asyncio
from urllib.parse import unquote

from hirsel.controller.controller import Controller
from hirsel.controller.retention import prune as prune_jobs
from hirsel.controller.views.jobs import View
from hirsel.controller.views.nodes import findings as findings_view
from hirsel.controller.views.nodes import pool_status
from hirsel.model.errors import BadRequest, NotFound, Unavailable, did_you_mean
from hirsel.model.gpus.cards import selects
from hirsel.model.messages import ClearFault
from hirsel.model.text import quoted
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state import events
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


async def prune(controller: Controller, call: Call) -> View:
    return {"pruned": await prune_jobs(controller, call.duration("older_than"), spare_recent=0)}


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


async def drain(controller: Controller, call: Call, draining: bool = True) -> View:
    node = node_named(controller, call.target)
    controller.apply_and_commit(events.Drained(node.id, draining))
    return _changed(node)


async def resume(controller: Controller, call: Call) -> View:
    return await drain(controller, call, draining=False)


async def dead(controller: Controller, call: Call) -> View:
    node = node_named(controller, call.target)
    controller.apply_and_commit(events.DeclaredDead(node.id))
    return _changed(node)


def _changed(node: NodeLedger) -> View:
    jobs = sorted({holding.job for holding in node.holdings.values()})
    return {"name": node.name, "state": node.state, "jobs": [str(job) for job in jobs]}
