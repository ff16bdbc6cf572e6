"""Who may call which route, and what they see of others' jobs. A route not named is for administrators."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from hirsel.controller.api.accounts import TOKEN
from hirsel.controller.api.checkpoints import ATTEMPT
from hirsel.controller.api.jobs import JOB, check_is_own
from hirsel.controller.api.leases import LEASE
from hirsel.controller.api.pool import NODE
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.model.errors import Denied
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.transport.http_server import Answer, Call, Caller, Route

_LOOKS = ("status", "findings", "offerings", "leases", "guests", "jobs", "usage", "quotas", "tokens", "me")
FOR_ANYONE = {
    *(("GET", f"/v1/{name}") for name in _LOOKS),
    *(("GET", f"/v1/{name}") for name in ("overview", "search", "openapi.json")),
    *(("GET", path) for path in (JOB, JOB + "/tasks", LEASE, NODE, NODE + "/history", "/metrics")),
    *(("POST", path) for path in ("/v1/jobs", "/v1/wait", "/v1/tokens", TOKEN + "/revoke")),
    *(("POST", ATTEMPT + verb) for verb in ("", "/read", "/remove")),  # which ask for the attempt's key
}
_VERBS = ("cancel", "retry", "update", "hold", "resume", "signal", "output", "stdin", "tether")
FOR_THE_JOBS_USER = {("POST", f"{JOB}/{verb}") for verb in _VERBS}

_PRIVATE: View = {
    "command": [],
    "cwd": None,
    "line": None,
    "checkpoint_dir": None,
    "last_lines": "",
    "warnings": [],
}


def guarded(controller: Controller, routes: Iterable[Route]) -> list[Route]:
    def admit(route: tuple[str, str], call: Call) -> None:
        if call.caller.admin:
            return
        if call.caller.read_only and route[0] != "GET":
            raise Denied("this token is read-only")
        if route in FOR_THE_JOBS_USER:
            check_is_own(call.caller, controller.job(parse_ref(call.target).job))
        elif route not in FOR_ANYONE:
            raise Denied(f"only the pool's administrators may do that, and {call.caller.name} is not one")

    def guard(route: tuple[str, str], answer: Answer) -> Route:
        def submit(call: Call) -> Any:
            """It commits before it answers, and tells nothing of other jobs."""
            admit(route, call)
            return answer(call)

        async def checked(call: Call) -> Any:
            controller.flush()
            admit(route, call)
            value = await answer(call)
            return value if call.caller.admin else _seen_by(call.caller, value)

        return *route, submit if route == ("POST", "/v1/jobs") else checked

    return [guard((method, path), answer) for method, path, answer in routes]


def _seen_by(caller: Caller, answer: Any) -> Any:
    if isinstance(answer, dict):
        listed = (job for key in ("jobs", "unsuccessful_jobs", "waiting") for job in answer.get(key, ()))
        for job in (answer, *listed):
            if "command" in job and job["user"] != caller.name:
                _hide(job)
    return answer


def _hide(job: View) -> None:
    """Why a job ended may quote its paths, so only why it waits is shown."""
    job.update({key: value for key, value in _PRIVATE.items() if key in job})
    if job["state"] not in ("queued", "running"):
        job["reason"] = None
    for attempt in job.get("attempts", ()):
        attempt["reason"] = None
    for rank in job["ranks"]:
        rank["log_files"] = []
