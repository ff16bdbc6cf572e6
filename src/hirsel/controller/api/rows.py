"""This handler gives the compact listing, which has only the columns that its caller names."""

from __future__ import annotations

from hirsel.controller.controller import Controller
from hirsel.controller.views.columns import ANNOTATION, NAMES, column
from hirsel.controller.views.jobs import View
from hirsel.controller.views.rows import Selection, find_rows
from hirsel.model.errors import BadRequest, did_you_mean
from hirsel.model.jobs.job_ids import Ref, parse_ref
from hirsel.model.text import quoted
from hirsel.transport.http_server import Call

_MOST_COLUMNS = 100
_MOST_NAMED = 100_000


async def rows(controller: Controller, call: Call) -> View:
    names = _words(call, "columns", _MOST_COLUMNS)
    for name in names:
        if name not in NAMES and not name.startswith(ANNOTATION):
            raise BadRequest(f"there is no column {quoted(name)}{did_you_mean(name, NAMES)}")
    since = call.fields.get("ended_since")
    if since is not None and (type(since) not in (int, float) or not 0 <= since < 1e15):
        raise BadRequest(f"ended_since must be a time in seconds since 1970, not {quoted(since)}")
    wanted = Selection(
        [parse_ref(word) for word in _words(call, "jobs")],
        _words(call, "users"),
        [name.casefold() for name in _words(call, "names")],
        since,
    )
    last = call.fields.get("after")
    found, cursor = find_rows(controller, wanted, Ref(0) if last is None else parse_ref(last))
    viewer = None if call.caller.admin else call.caller.name
    return {
        "now": controller.clock.now(),
        "columns": {name: column(controller, name, found, viewer) for name in names},
        "next": cursor and str(cursor),
    }


def _words(call: Call, field: str, most: int = _MOST_NAMED) -> list[str]:
    words = call.fields.get(field) or []
    if not isinstance(words, list) or len(words) > most or not all(isinstance(x, str) for x in words):
        raise BadRequest(f"{field} must be a list of at most {most:,} texts")
    return [word.encode(errors="backslashreplace").decode() for word in words]
