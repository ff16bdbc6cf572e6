"""This module gives each route of the table its handler, behind the guards that every route has."""

from __future__ import annotations

import inspect
import os
from collections.abc import Awaitable, Callable, Iterable
from functools import cache, partial
from typing import Any

from hirsel.controller.api import (
    audit,
    backups,
    channels,
    forwarding,
    inspection,
    jobs,
    leases,
    listings,
    monitoring,
    output,
    pool,
    pruning,
    quotas,
    reservations,
    results,
    rows,
    signals,
    snapshots,
    steps,
    submission,
    tethers,
    usage,
    users,
    wait,
)
from hirsel.controller.api.authorization import authorize
from hirsel.controller.controller import Controller
from hirsel.model.routes import Route
from hirsel.transport.http_server import BoundRoute, Call, Handler, bind

_STATELESS = (
    inspection,
    audit,
    backups,
    channels,
    forwarding,
    quotas,
    usage,
    users,
    jobs,
    leases,
    listings,
    monitoring,
    output,
    pool,
    pruning,
    reservations,
    rows,
    results,
    signals,
    snapshots,
    steps,
    submission,
    tethers,
    wait,
)
"""The handlers of these groups keep no state, so they are functions of the controller and the call."""
_MODULES = {module.__name__.rpartition(".")[2]: module for module in _STATELESS}


def guarded_routes(controller: Controller, routes: Iterable[Route], **groups: object) -> list[BoundRoute]:
    """Bind the routes. `groups` are the objects whose methods are the handlers that keep state."""
    return bind(routes, groups | _MODULES, partial(_guard, controller))


def _guard(controller: Controller, route: Route, handler: Callable[..., Any]) -> Handler:
    if route.group in _MODULES:
        handler = partial(handler, controller)
    waits = inspect.iscoroutinefunction(handler)
    if audit.is_recorded(route):
        handler, waits = partial(audit.recorded, controller, route, handler), True
    checking = bool(os.environ.get("HIRSEL_CHECK_API"))

    def outgoing(call: Call, answer: Any) -> Any:
        if route.answer and not call.caller.admin:
            answer = _redactor(route.answer)(answer, call.caller.name)
        if route.answer and checking:
            from hirsel.controller.api.schema.checking import check_answer

            check_answer(answer, route.answer)
        return answer

    def at_once(call: Call) -> Any:
        """Serve a submission. It needs no flush, as it commits before it answers and reads no other job."""
        authorize(controller, route, call)
        answer = handler(call)
        return when_ready(call, answer) if inspect.iscoroutine(answer) else outgoing(call, answer)

    async def when_ready(call: Call, answer: Awaitable[Any]) -> Any:
        return outgoing(call, await answer)

    async def after_flush(call: Call) -> Any:
        controller.flush()
        authorize(controller, route, call)
        return outgoing(call, await handler(call))

    return after_flush if waits else at_once


@cache
def _redactor(answer: str) -> Callable[[Any, str], Any]:
    """Load the types on first need, so that a daemon's start does not wait for them."""
    from hirsel.controller.api.redaction import redactor

    return redactor(answer)
