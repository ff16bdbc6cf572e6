"""Looking at the pool, and looking after its nodes and cards."""

from __future__ import annotations

import asyncio
from urllib.parse import unquote

from hirsel.controller.controller import Controller
from hirsel.controller.retention import prune
from hirsel.controller.views.jobs import View
from hirsel.controller.views.nodes import findings, pool_status
from hirsel.model.errors import BadRequest, NotFound, Unavailable, did_you_mean
from hirsel.model.gpus.cards import selects
from hirsel.model.messages import ClearFault
from hirsel.model.text import quoted
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state import events
from hirsel.transport.http_server import Call, Route

NODE = "/v1/nodes/([^/]+)"


def node_named(controller: Controller, name: str) -> NodeLedger:
    name, nodes = unquote(name), {node.name: node for node in controller.pool.state.members()}
    if name not in nodes:
        raise NotFound(f"there is no node {quoted(name)}{did_you_mean(name, sorted(nodes))}")
    return nodes[name]


class PoolRoutes:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    def routes(self) -> list[Route]:
        return [
            ("GET", "/v1/status", self.status),
            ("GET", "/v1/findings", self.findings),
            ("POST", "/v1/prune", self.prune),
            ("POST", "/v1/cards/clear", self.clear),
            ("POST", NODE + "/drain", lambda call: self._drain(call, True)),
            ("POST", NODE + "/resume", lambda call: self._drain(call, False)),
            ("POST", NODE + "/dead", self.dead),
        ]

    async def status(self, call: Call) -> View:
        return pool_status(self._controller)

    async def findings(self, call: Call) -> View:
        return {"findings": findings(self._controller)}

    async def prune(self, call: Call) -> View:
        return {"pruned": await prune(self._controller, call.duration("older_than"), spare_recent=0)}

    async def clear(self, call: Call) -> View:
        controller, selector, name = self._controller, str(call.fields.get("card")), call.fields.get("node")
        nodes = [node_named(controller, str(name))] if name else controller.pool.state.members()
        found = [(node, card) for node in nodes for card in node.record.cards if selects(selector, card)]
        if not found:
            raise NotFound(f"there is no card {quoted(selector)}; `hirsel status` lists them")
        if len(found) > 1:
            raise BadRequest(f"{quoted(selector)} matches {len(found)} cards; give its UUID, or add --node")
        node, card = found[0]
        if node.keeper is None:
            raise Unavailable(f"node {node.name} is lost")
        controller.order(node.id, ClearFault(card.uuid))
        deadline = asyncio.get_running_loop().time() + 5
        while True:
            now = next((other for other in node.record.cards if other.uuid == card.uuid), None)
            if now is None or now.healthy or asyncio.get_running_loop().time() > deadline:
                return {"node": node.name, "uuid": card.uuid, "problem": now and now.problem}
            await asyncio.sleep(0.05)

    async def _drain(self, call: Call, draining: bool) -> View:
        node = node_named(self._controller, call.target)
        self._controller.apply_and_commit(events.Drained(node.id, draining))
        return self._node(node)

    async def dead(self, call: Call) -> View:
        node = node_named(self._controller, call.target)
        self._controller.apply_and_commit(events.DeclaredDead(node.id))
        return self._node(node)

    def _node(self, node: NodeLedger) -> View:
        jobs = sorted({holding.job for holding in node.holdings.values()})
        return {"name": node.name, "state": node.state, "jobs": [str(job) for job in jobs]}
