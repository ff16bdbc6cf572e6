"""These handlers make, move and end reservations."""

from __future__ import annotations

from msgspec.structs import replace

from hirsel.model.dates import format_time
from hirsel.model.errors import BadRequest, Conflict, Denied
from hirsel.model.jobs.spec import JobSpec
from hirsel.model.reservations import MAX_RESERVATIONS, Allowance, Reservation
from hirsel.model.text import counted
from hirsel.model.units import format_duration
from hirsel.scheduling.policy.booking import Booker, bad_cards
from hirsel.scheduling.policy.offerings import with_offering
from hirsel.scheduling.policy.timed_jobs import refuse_the_past, reservation_named, without_ended_reservation
from hirsel.scheduling.state import events
from hirsel.scheduling.state.pool_state import PoolState


def on_reserved(state: PoolState, event: events.Reserved) -> None:
    wanted = event.reservation
    if wanted.end <= wanted.start:
        start, end = (format_time(at, zone=True) for at in (wanted.start, wanted.end))
        raise BadRequest(f"--until {end} is not after --from {start}; the end must come after the start")
    if len(state.calendar.reservations) >= MAX_RESERVATIONS:
        raise BadRequest(f"the pool has {MAX_RESERVATIONS:,} reservations, which is the limit")
    wanted = replace(wanted, needs=with_offering(state, JobSpec(name="", needs=wanted.needs)).needs)
    booker, seconds = Booker(state, wanted), wanted.end - wanted.start
    booker.check_possible()
    try:
        refuse_the_past(wanted.start, "--from", state.now)
        refuse_the_past(wanted.end, "--until", state.now)
    except BadRequest as refusal:
        raise BadRequest(f"{refusal}\n{booker.advice(seconds)}") from None
    if event.allowance:
        _check_allowance(state, wanted, booker.count, event.allowance)
    if (cards := booker.choose()) is None:
        raise Conflict(f"{booker.why_not()}\n{booker.advice(seconds)}")
    _save(state, replace(wanted, cards=cards, placed_at=state.now))


def _check_allowance(state: PoolState, wanted: Reservation, cards: int, allowance: Allowance) -> None:
    """Refuse more than a user may book. What is left of all the reservations that they made counts."""
    if allowance.ahead is not None and wanted.end - state.now > allowance.ahead:
        raise Denied(f"in this pool a user's reservation must end within {format_duration(allowance.ahead)}")
    held = [(x, len(x.cards)) for x in state.calendar.reservations.values() if x.made_by == wanted.made_by]
    held.append((wanted, cards))
    hours = sum(count * (each.end - max(each.start, state.now)) for each, count in held) / 3600
    if allowance.gpu_hours is not None and hours > allowance.gpu_hours:
        raise Denied(
            f"{wanted.made_by} would then have {hours:,.4g} GPU-hours booked, "
            f"and in this pool a user may have {allowance.gpu_hours:,}"
        )
    starts = {max(each.start, wanted.start) for each, _ in held if each.start < wanted.end}
    most = max(sum(count for each, count in held if each.start <= at < each.end) for at in starts)
    if allowance.gpus is not None and most > allowance.gpus:
        raise Denied(
            f"{wanted.made_by} would then have {counted(most, 'card')} booked at once, "
            f"and in this pool a user may have {allowance.gpus:,}"
        )


def on_unreserved(state: PoolState, event: events.Unreserved) -> None:
    end(state, [reservation_named(state, event.reservation)])


def end(state: PoolState, reservations: list[Reservation]) -> None:
    """Forget reservations. Their jobs become ordinary ones, and those that still run become preemptible."""
    for each in reservations:
        state.calendar.remove(each.id)
        state.changes.reservations[each.id] = None
    for entry in state.jobs.values() if reservations else ():
        if (spec := without_ended_reservation(state, entry.job.spec)) is not entry.job.spec:
            entry.job.spec = replace(spec, preemptible=True) if entry.live else spec
            for grant in entry.grants.values():
                state.ledger.update(grant)
            state.save_job(entry)


def move_off_bad_cards(state: PoolState, again: bool) -> bool:
    """Move the reservations that have bad cards, the earliest first, and return whether any moved.

    Those that had nowhere to go are tried only `again`.
    """
    calendar, moved, stranded = state.calendar, False, set()
    for each in sorted(calendar.reservations.values(), key=lambda each: each.start):
        if not (bad := bad_cards(state, each)):
            continue
        stranded.add(each.id)
        if again or each.id not in calendar.stranded:
            grants = (grant for card in each.cards for grant in state.nodes[card.node].holdings.values())
            in_use = any(grant.holder.spec.needs.reservation == each.id for grant in grants)
            if set(cards := Booker(state, each).replace(bad, in_use)) != set(each.cards):
                _save(state, replace(each, cards=cards, placed_at=state.now))
                moved = True
    calendar.stranded = stranded
    return moved


def _save(state: PoolState, reservation: Reservation) -> None:
    state.calendar.put(reservation)
    state.changes.reservations[reservation.id] = reservation
