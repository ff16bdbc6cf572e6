"""This module records each call that changes the pool, by the route table, and serves the audit log."""

from __future__ import annotations

import asyncio
import inspect
import itertools
import logging
import math
import re
from typing import Any
from urllib.parse import unquote

from msgspec.structs import asdict

from hirsel.controller.controller import Controller
from hirsel.controller.store.audit_log import AuditEntry, AuditLog
from hirsel.controller.views.jobs import View
from hirsel.model.errors import BadRequest, StoreFailed
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.jobs.options import check_names
from hirsel.model.periods import parse_period
from hirsel.model.routes import Access, Route
from hirsel.model.text import printable
from hirsel.transport.http_server import Call, Handler

logger = logging.getLogger(__name__)
_PAGE = 1000
_MOST_VALUES, _LONGEST_TEXT = 24, 120
HIDDEN = "(hidden)"
_SHOWN_NAMES = (
    "at begin card count cpus device_policy exclude expires file from gpu gpu_model gpus grace guest holder "
    "ids jobs kind max_parallel mem models name node nodes offering offerings older_than on path priority "
    "reason reservation retries signal time until user users uuid"
)
_SHOWN = frozenset(_SHOWN_NAMES.split())
"""Text is recorded only under these names, so a new field is hidden until it is listed here."""
_SECRET = re.compile(r"\S*(://|hirsel(token)?1[a-z2-7]{16})\S*", re.IGNORECASE)
"""A URL, a token or an invitation is hidden wherever it is, as when it is pasted into a reason."""


def is_recorded(route: Route) -> bool:
    """Say whether the route's calls go in the log. A submission does not, as the job is its record."""
    return route.method == "POST" and route.changes and route.handler != "submission.submit"


async def recorded(controller: Controller, route: Route, handler: Handler, call: Call) -> Any:
    """Serve a call, and record it before it is answered, unless it was refused and so changed nothing."""
    target, owner = unquote(call.target) or None, None
    if route.access is Access.OWNER:
        target, owner = str(ref := parse_ref(call.target)), controller.job(ref.job).user

    def record(target: object, finished: bool) -> None:
        entry = AuditEntry(
            at=controller.clock.now(),
            user=call.caller.name,
            route=route.path,
            action=route.summary or route.path,
            target=None if target is None else _text(str(target)),
            owner=owner,
            fields=without_secrets(call.fields),
            token=call.caller.token,
            finished=finished,
        )
        try:
            AuditLog(controller.store.database).add(entry)
        except StoreFailed:
            logger.warning("the audit log could not take %r", entry)

    try:
        answer = handler(call)
        answer = await answer if inspect.isawaitable(answer) else answer
    except (BadRequest, StoreFailed):
        raise
    except (Exception, asyncio.CancelledError):
        record(target, finished=False)
        raise
    record(target or (answer.get("id") if isinstance(answer, dict) else None), finished=True)
    return answer


def without_secrets(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that a call set, cut to a bounded size, with all that could be secret hidden."""
    room = itertools.count(_MOST_VALUES, -1)

    def has_room(_: object) -> bool:
        return next(room) > 0

    def inner(value: Any, shown: bool) -> Any:
        if isinstance(value, list) and shown:
            kept = [plain(each, True) for each in itertools.takewhile(has_room, value)]
            return kept + ["..."] * (len(kept) < len(value))
        if isinstance(value, dict) and shown:
            table = {_text(k): plain(each, True) for k, each in itertools.takewhile(has_room, value.items())}
            return table | ({"...": "..."} if len(table) < len(value) else {})
        return plain(value, shown)

    def plain(value: Any, shown: bool) -> Any:
        if isinstance(value, int | float):
            return value if abs(value) < 2**63 else _text(str(value))
        return _text(value) if shown and isinstance(value, str) else HIDDEN

    given = (
        (name, value) for name, value in fields.items() if value not in (None, [], {}) and name != "wait"
    )
    return {_text(k): inner(value, k in _SHOWN) for k, value in itertools.islice(given, _MOST_VALUES)}


def _text(text: str) -> str:
    text = printable(_SECRET.sub(HIDDEN, text[: 2 * _LONGEST_TEXT]))
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."


async def audit(controller: Controller, call: Call) -> View:
    check_names(call.fields, ("since", "until", "user", "target", "before", "limit"))
    since, until = parse_period(call.fields.get("since"), call.fields.get("until"), controller.clock.now())
    limit = call.integer("limit", 100, 1, _PAGE)
    found = AuditLog(controller.store.database).find(
        since or 0.0,
        math.inf if until is None else until,
        call.text("user", 256) or None,
        call.text("target", 256) or None,
        call.integer("before", 10**18 - 1),
        limit + 1,
    )
    return {
        "entries": [{"id": id} | asdict(entry) for id, entry in found[:limit]],
        "next": found[limit - 1][0] if len(found) > limit else None,
    }
