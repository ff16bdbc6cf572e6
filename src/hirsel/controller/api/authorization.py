"""This module decides whether a caller has the access that a route declares."""

from __future__ import annotations

import contextlib

from hirsel.controller import user_lookup
from hirsel.controller.controller import Controller
from hirsel.model.errors import Denied, StoreFailed, Unidentified
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.records import Job
from hirsel.model.routes import Access, Route
from hirsel.transport.http_server import Call, Caller

_LEFT_TO_THE_SUSPENDED = ("jobs.cancel", "accounts.revoke", "reservations.unreserve")


def authorize(controller: Controller, route: Route, call: Call) -> None:
    _check_user(controller, route, call)
    if call.caller.admin:
        return
    if call.caller.read_only and route.method != "GET":
        raise Denied("this token is read-only")
    if route.access is Access.OWNER:
        check_is_own(call.caller, controller.job(parse_ref(call.target).job))
    elif route.access is not Access.USER:
        if call.caller.read_only:
            raise Denied("only the pool's administrators may do that, and never with a read-only token")
        raise Denied(f"only the pool's administrators may do that, and {call.caller.name} is not one")


def _check_user(controller: Controller, route: Route, call: Call) -> None:
    """Refuse a removed user's token, and changes by a removed or suspended user, who is no administrator."""
    caller, changes = call.caller, route.method == "POST" and route.changes
    if changes or caller.token:
        uid = controller.pool.state.roster.of(caller.name).uid
        with contextlib.suppress(StoreFailed):  # jobs must be cancelled and pruned on a full disk too
            user_lookup.refresh(controller, [caller.name])
        if (
            caller.token
            and controller.shared
            and uid not in (None, controller.pool.state.roster.of(caller.name).uid)
        ):
            raise Unidentified(f"the token is not valid, since {caller.name} is now another account")
    if caller.owner or caller.name not in controller.pool.state.roster.obstacles:
        return
    record = controller.pool.state.roster.of(caller.name)
    if record.removed and caller.token:
        raise Unidentified(f"the token is not valid, since the user {caller.name} no longer has an account")
    call.caller = caller._replace(admin=False)
    if changes and route.handler not in _LEFT_TO_THE_SUSPENDED:
        if (suspension := record.suspension) is None:
            raise Denied(f"{record.obstacle} on the controller's machine")
        reason = f": {suspension.reason}" if suspension.reason else ""
        raise Denied(f"{caller.name} was suspended from this pool by {suspension.by}{reason}")


def check_is_own(caller: Caller, job: Job) -> None:
    if job.user != caller.name and not caller.admin:
        raise Denied(f"job {job.id} belongs to {job.user}")
