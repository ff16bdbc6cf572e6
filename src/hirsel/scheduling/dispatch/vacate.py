"""This module stops the jobs that would still run when their card's booking or node's maintenance starts."""

from __future__ import annotations

import math

from hirsel.model.records import StopRequest, Task
from hirsel.model.units import format_duration
from hirsel.scheduling.state.calendar import MARGIN, notice_before, outstays
from hirsel.scheduling.state.orders import order_stop
from hirsel.scheduling.state.pool_state import PoolState

LEAST_GRACE = 5.0
"""Short notice never cuts a grace time to less than this."""


def vacate(state: PoolState) -> None:
    calendar = state.calendar
    for start, id in calendar.planned:
        node = state.nodes[id]
        for task in state.tasks_on(node):
            grace = state.jobs[task.job].job.spec.grace
            if state.now >= start - MARGIN - grace:
                _stop(state, task, start, grace, f"node {node.name} was drained{node.plan_in_words}")
    for id in dict.fromkeys(closure.card.node for closure in calendar.booked):
        for task in state.tasks_on(state.nodes[id]):
            _make_way_for_bookings(state, task, id)


def _make_way_for_bookings(state: PoolState, task: Task, node: str) -> None:
    spec, calendar = state.jobs[task.job].job.spec, state.calendar
    own = calendar.reservations.get(spec.needs.reservation or 0)
    places = (rank.place for rank in task.attempt.ranks if rank.place.node == node)
    for booking in calendar.bookings_of(places, spec.needs.reservation):
        if outstays(state.jobs[task.job].grants[task.attempt.grant], booking):
            continue
        if state.now >= booking.start - MARGIN - (notice := notice_before(booking, spec.grace, own)):
            # With no notice at all the time cannot be met anyway, so nothing is gained by a kill.
            grace = min(spec.grace, max(notice, LEAST_GRACE)) if notice else spec.grace
            _stop(state, task, booking.start, grace, f"it was preempted for reservation {booking.name}")


def _stop(state: PoolState, task: Task, start: float, grace: float, reason: str) -> None:
    """Stop and requeue a task. One whose limit ends before `start` runs to it, and loses only grace time."""
    limit = state.jobs[task.job].job.spec.time_limit or math.inf
    ends_at = (task.attempt.started_at or state.now) + limit
    if ends_at > start:
        order_stop(state, task, StopRequest("fault", reason, grace, planned=True))
    elif state.now >= max(ends_at, start - MARGIN):
        order_stop(state, task, StopRequest("time", f"it reached its time limit of {format_duration(limit)}"))
