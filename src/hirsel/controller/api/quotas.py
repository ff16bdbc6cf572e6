"""These handlers list, set and remove quotas."""

from __future__ import annotations

import asyncio
from urllib.parse import unquote

from hirsel.controller import user_lookup
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View, cpus
from hirsel.model.quotas import Quota, parse_quota, parse_user
from hirsel.model.text import first_of
from hirsel.scheduling.policy.offerings import offering_named
from hirsel.scheduling.policy.quotas import jobs_never_allowed
from hirsel.scheduling.state import events
from hirsel.transport.http_server import Call


async def quotas(controller: Controller, call: Call) -> View:
    listed = sorted(controller.pool.state.quotas.values(), key=lambda quota: quota.user)
    problems = await asyncio.to_thread(lambda: [user_lookup.why_unknown(each.user) for each in listed])
    return {"quotas": [_noted(*pair) for pair in zip(listed, problems, strict=True)]}


async def set_quota(controller: Controller, call: Call) -> View:
    """Change the limits that are named. A user's first quota begins as the default, so none is lost."""
    name = parse_user(unquote(call.target))
    problem = await asyncio.to_thread(user_lookup.why_unknown, name, True)
    state = controller.pool.state
    before = state.quotas.get(name) if name.startswith("@") else state.quota_of(name)
    quota = parse_quota(name, call.fields, before)
    for offering in call.fields.get("offerings") or ():
        if not before or offering.lower() not in before.offerings:
            offering_named(state, offering.lower())
    if quota.is_of_group:
        user_lookup.refresh(controller, user_lookup.active_users(controller), new_quota=name)
    controller.apply_and_commit(events.QuotaSet(name, quota))
    view = _noted(quota, problem)
    if stuck := jobs_never_allowed(controller.pool.state, name):
        view["warnings"].append(f"these waiting jobs can never start within their quota: {first_of(stuck)}")
    return view


async def remove_quota(controller: Controller, call: Call) -> View:
    controller.apply_and_commit(events.QuotaSet(user := parse_user(unquote(call.target)), None))
    return {"user": user}


def quota_view(quota: Quota) -> View:
    return {
        "user": quota.user,
        "gpus": None if quota.millicards is None else quota.millicards / 1000,
        "cpus": None if quota.millicpus is None else cpus(quota.millicpus),
        "memory_bytes": quota.memory_bytes,
        "offerings": quota.offerings,
        "source": "config" if quota.configured else "command",
    }


def _noted(quota: Quota, problem: str | None) -> View:
    return quota_view(quota) | {"warnings": [problem] if problem else []}
