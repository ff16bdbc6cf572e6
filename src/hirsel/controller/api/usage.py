"""This handler sums the GPU time of users, guests, pods and leases over a period."""

from __future__ import annotations

import math

from hirsel.controller.api.quotas import quota_view
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.model.periods import parse_period
from hirsel.scheduling.state import events
from hirsel.scheduling.state.lease_usage import HOLDER_KINDS
from hirsel.transport.http_server import Call

_HOUR, _WEEK = 3600, 7 * 86400.0


async def usage(controller: Controller, call: Call) -> View:
    now = controller.clock.now()
    since, until = parse_period(call.fields.get("since"), call.fields.get("until"), now)
    since = min(until or now, now) - _WEEK if since is None else since
    controller.apply(events.Tallied())
    controller.flush()
    state, now = controller.pool.state, controller.clock.now()
    until = now if until is None else until
    totals = controller.store.usage(*hours_of(since, until, now))
    holders = state.users | state.ledger.lease_usage.holders
    holding = {name for name, each in holders.items() if each.held.millicards and until >= now}
    views = []
    for name in sorted(totals.keys() | holding):
        leased, idle, outside = totals.get(name, (0.0, 0.0, 0.0))
        prefix, colon, _ = name.partition(":")
        kind = prefix if colon and prefix in HOLDER_KINDS else "user"
        quota = state.quota_of(name) if name and kind == "user" else None
        views.append(
            {
                "user": name or None,
                "kind": kind,
                "gpu_hours": leased / _HOUR,
                "idle_gpu_hours": min(idle, leased) / _HOUR,
                "outside_gpu_hours": outside / _HOUR,
                "gpus_now": holders[name].held.millicards / 1000 if name in holders else 0,
                "quota": quota and quota_view(quota),
            }
        )
    return {"since": since, "until": until, "users": sorted(views, key=lambda view: -view["gpu_hours"])}


def hours_of(since: float, until: float, now: float) -> tuple[int, int]:
    """Return the first hour of a period, and the one after its last.

    Both ends are rounded down, so that periods which follow each other count no hour twice. The end is
    rounded up where it lies in the present hour, or where the period would otherwise be empty.
    """
    first, end = int(since // _HOUR), int(until // _HOUR)
    return first, math.ceil(until / _HOUR) if end == first or end >= now // _HOUR else end
