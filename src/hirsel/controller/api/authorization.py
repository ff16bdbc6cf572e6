"""This module decides whether a caller has the access that a route declares."""

from __future__ import annotations

from hirsel.controller.controller import Controller
from hirsel.model.errors import Denied
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.records import Job
from hirsel.model.routes import Access, Route
from hirsel.transport.http_server import Call, Caller


def authorize(controller: Controller, route: Route, call: Call) -> None:
    if call.caller.admin:
        return
    if call.caller.read_only and route.method != "GET":
        raise Denied("this token is read-only")
    if route.access is Access.OWNER:
        check_is_own(call.caller, controller.job(parse_ref(call.target).job))
    elif route.access is not Access.USER:
        raise Denied(f"only the pool's administrators may do that, and {call.caller.name} is not one")


def check_is_own(caller: Caller, job: Job) -> None:
    if job.user != caller.name and not caller.admin:
        raise Denied(f"job {job.id} belongs to {job.user}")
