"""These handlers list the pool's users, and suspend and resume them."""

from __future__ import annotations

import asyncio
from collections import Counter
from urllib.parse import unquote

from msgspec.structs import asdict, replace

from hirsel.controller import user_lookup
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.home.users import own_name
from hirsel.model.errors import BadRequest, Conflict
from hirsel.model.jobs.options import check_names, parse_text
from hirsel.model.quotas import parse_user
from hirsel.model.users import Suspension, UserRecord
from hirsel.scheduling.state import events
from hirsel.transport.http_server import Call


async def users(controller: Controller, call: Call) -> View:
    user_lookup.refresh(controller, list(controller.pool.state.roster.records))
    roster, jobs = controller.pool.state.roster, _jobs_by_user(controller)
    return {"users": [_view(roster.of(name), jobs) for name in sorted(roster.records.keys() | jobs.keys())]}


async def suspend(controller: Controller, call: Call) -> View:
    check_names(call.fields, ("reason",))
    name = parse_user(unquote(call.target))
    reason = None if call.fields.get("reason") is None else parse_text(call.fields["reason"], "--reason")
    if name.startswith("@"):
        raise BadRequest(
            f"a group cannot be suspended; `hirsel quota set {name} --cpus 0` stops its new jobs"
        )
    if name in (own_name(), call.caller.name):
        raise Conflict("the pool's owner cannot be suspended, and no administrator can suspend themselves")
    if not controller.shared:
        raise Conflict("this pool serves only its owner, so there is nobody to suspend")
    problem = await asyncio.to_thread(user_lookup.why_unknown, name, True)
    suspension = Suspension(call.caller.name, controller.clock.now(), reason)
    record = replace(controller.pool.state.roster.of(name), suspension=suspension)
    return _changed(controller, record, problem)


async def resume(controller: Controller, call: Call) -> View:
    """End a suspension, or else let a user whose account has gone run on the nodes that still know them."""
    user_lookup.refresh(controller, [name := parse_user(unquote(call.target))])
    record = controller.pool.state.roster.of(name)
    if record.suspension:
        return _changed(controller, record := replace(record, suspension=None), record.obstacle)
    if not record.removed:
        raise Conflict(f"{name} is not suspended; `hirsel user list` shows who is")
    return _changed(controller, replace(record, uid=None, removed=False), user_lookup.why_unknown(name))


def _changed(controller: Controller, record: UserRecord, problem: str | None) -> View:
    controller.apply_and_commit(events.UsersChanged([record]))
    return _view(record, _jobs_by_user(controller)) | {"warnings": [problem] if problem else []}


def _jobs_by_user(controller: Controller) -> Counter[str]:
    return Counter(entry.job.user for entry in controller.view.jobs.values())


def _view(record: UserRecord, jobs: Counter[str]) -> View:
    return {
        "user": record.name,
        "state": "suspended" if record.suspension else "removed" if record.removed else "active",
        "jobs": jobs[record.name],
        "groups": list(record.groups),
        "suspension": record.suspension and asdict(record.suspension),
    }
