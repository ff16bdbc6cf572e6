"""This module acts on the calendar as time passes."""

from __future__ import annotations

from hirsel.scheduling.dispatch.vacate import vacate
from hirsel.scheduling.lifecycle import maintenance, reservations
from hirsel.scheduling.state.pool_state import PoolState

_REVIEW_SECONDS = 10.0
"""This often, reservations that had nowhere to move try again."""


def advance(state: PoolState, ticked: bool) -> bool:
    """Do what is due, and return whether that calls for a pass."""
    calendar, now = state.calendar, state.now
    if changed := now >= calendar.due_at:
        reservations.end(state, [each for each in calendar.reservations.values() if each.end <= now])
        maintenance.begin_and_end(state)
        for job in calendar.take_due_jobs(now):
            if entry := state.jobs.get(job):
                state.update_queue(entry)
    if ticked and calendar.has_closures:
        if review := abs(now - calendar.reviewed_at) >= _REVIEW_SECONDS:
            calendar.reviewed_at = now
        changed |= reservations.move_off_bad_cards(state, review) or _has_a_stale_hold(state)
        vacate(state)
    return changed


def _has_a_stale_hold(state: PoolState) -> bool:
    """Return whether a job has waited so long that it could no longer use what is held for it."""
    return not all(
        state.calendar.allows(hold.holder.spec, hold.places, max(state.now, hold.start or 0.0))
        for hold in state.plan.holds
    )
