"""These handlers serve the dashboard, `top` and Prometheus, and the OpenAPI document."""

from __future__ import annotations

import asyncio
from typing import get_args

from hirsel.controller.api.pool import node_named
from hirsel.controller.controller import Controller
from hirsel.controller.telemetry.history_points import SPANS
from hirsel.controller.views.jobs import View, views_of
from hirsel.controller.views.nodes import node_view
from hirsel.controller.views.overview import overview as overview_view
from hirsel.controller.views.search import Order, Search, Wanted
from hirsel.controller.views.search import search as search_jobs
from hirsel.model.limits import MAX_NAME_LENGTH, MAX_PAGE_LENGTH, MAX_PAGE_OFFSET
from hirsel.transport.http_server import Call, Document


async def overview(controller: Controller, call: Call) -> View:
    most_alerts = call.integer("alerts", 20, 0, MAX_PAGE_LENGTH)
    return overview_view(controller, call.text("find", MAX_NAME_LENGTH), *_page(call, 12), most_alerts)


async def search(controller: Controller, call: Call) -> View:
    query = Search(
        call.text("text", MAX_NAME_LENGTH).strip().casefold(),
        call.text("user", MAX_NAME_LENGTH).strip(),
        call.text("user_part", MAX_NAME_LENGTH).strip().casefold(),
        call.choice("state", get_args(Wanted)),
        call.choice("sort", get_args(Order)) or "id",
        call.flag("descending"),
        *_page(call, 50),
    )
    total, found = search_jobs(controller, query)
    jobs = views_of(controller, found)
    return {"now": controller.clock.now(), "total": total, "jobs": jobs}


async def node(controller: Controller, call: Call) -> View:
    return node_view(controller, node_named(controller, call.target))


async def history(controller: Controller, call: Call) -> View:
    node, now = node_named(controller, call.target), controller.clock.now()
    span = call.choice("span", tuple(SPANS)) or "hour"
    return await controller.history.of(node.id, node.record.cards, span, now)


async def description(controller: Controller, call: Call) -> View:
    from hirsel.controller.api.schema.openapi import document

    return document()


async def metrics(controller: Controller, call: Call) -> Document:
    from hirsel.controller.views.metrics import CONTENT_TYPE, Snapshot

    return Document(CONTENT_TYPE, await asyncio.to_thread(Snapshot(controller).text))


def _page(call: Call, usual: int) -> tuple[int, int]:
    return call.integer("offset", 0, 0, MAX_PAGE_OFFSET), call.integer("limit", usual, 0, MAX_PAGE_LENGTH)
