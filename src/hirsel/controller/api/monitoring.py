"""What the dashboard, `top` and Prometheus ask for, and the API's own description."""

from __future__ import annotations

import asyncio
import time
from typing import get_args

from hirsel.controller.api.pool import NODE, node_named
from hirsel.controller.controller import Controller
from hirsel.controller.telemetry.card_history import SPANS
from hirsel.controller.views.jobs import View, view_of
from hirsel.controller.views.nodes import node_view
from hirsel.controller.views.overview import overview
from hirsel.controller.views.search import Order, Search, Wanted, search
from hirsel.model.limits import MAX_NAME_LENGTH, MAX_PAGE_LENGTH, MAX_PAGE_OFFSET
from hirsel.transport.http_server import Call, Document, Route


class WatchRoutes:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    def routes(self) -> list[Route]:
        return [
            ("GET", "/v1/overview", self.overview),
            ("GET", "/v1/search", self.search),
            ("GET", NODE, self.node),
            ("GET", NODE + "/history", self.history),
            ("GET", "/v1/openapi.json", self.description),
            ("GET", "/metrics", self.metrics),
        ]

    async def overview(self, call: Call) -> View:
        return overview(self._controller, call.text("find", MAX_NAME_LENGTH), *_page(call, 12))

    async def search(self, call: Call) -> View:
        controller = self._controller
        query = Search(
            call.text("text", MAX_NAME_LENGTH),
            call.text("user", MAX_NAME_LENGTH),
            call.choice("state", get_args(Wanted)),
            call.choice("sort", get_args(Order)) or "id",
            call.flag("descending"),
            *_page(call, 50),
        )
        total, ids = search(controller, query)
        jobs = [view_of(controller, controller.job(id)) for id in ids]
        return {"now": time.time(), "total": total, "jobs": jobs}

    async def node(self, call: Call) -> View:
        return node_view(self._controller, node_named(self._controller, call.target))

    async def history(self, call: Call) -> View:
        node, now = node_named(self._controller, call.target), time.time()
        step, length = SPANS[span := call.choice("span", tuple(SPANS)) or "hour"]
        cards = [
            {"uuid": card.uuid, "index": card.index}
            | self._controller.history.of(node.id, card.uuid, span, now)
            for card in node.record.cards
        ]
        return {"start": (now // step - length + 1) * step, "step": step, "cards": cards}

    async def description(self, call: Call) -> View:
        from hirsel.controller.api.schema.openapi import document

        return document()

    async def metrics(self, call: Call) -> Document:
        from hirsel.controller.views.metrics import CONTENT_TYPE, Snapshot

        return Document(CONTENT_TYPE, await asyncio.to_thread(Snapshot(self._controller).text))


def _page(call: Call, usual: int) -> tuple[int, int]:
    return call.integer("offset", 0, 0, MAX_PAGE_OFFSET), call.integer("limit", usual, 0, MAX_PAGE_LENGTH)
