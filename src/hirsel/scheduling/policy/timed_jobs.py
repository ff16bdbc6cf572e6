"""These rules admit the jobs that name a time or a reservation, and keep updates from breaking a booking."""

from __future__ import annotations

import math

from msgspec.structs import replace

from hirsel.model.dates import format_time
from hirsel.model.errors import BadRequest, Conflict, NotFound
from hirsel.model.jobs.spec import JobSpec
from hirsel.model.reservations import Reservation
from hirsel.scheduling.placement.fit import place
from hirsel.scheduling.policy.admission import gang_in_words, one_rank
from hirsel.scheduling.policy.booking import cards_in_words
from hirsel.scheduling.resources.feasibility import is_wanted
from hirsel.scheduling.state.pool_state import OpenJob, PoolState, PoolView

LATENESS = 5.0
"""A time this many seconds ago still counts as now, since a request takes time to arrive."""


def refuse_the_past(at: float, what: str, now: float) -> None:
    if at < now - LATENESS:
        raise BadRequest(
            f"{what} {format_time(at, zone=True)} is in the past; it is now {format_time(now, zone=True)}"
        )


def reservation_named(state: PoolView, id: int) -> Reservation:
    if (reservation := state.calendar.reservations.get(id)) is None:
        raise NotFound(f"there is no reservation R{id}, or it has ended; `hirsel reservations` lists them")
    return reservation


def check_times(state: PoolState, spec: JobSpec, old: JobSpec | None = None) -> None:
    """Refuse a new or changed job whose `--begin` is past, or that its reservation could never run."""
    if spec.begin is not None and (old is None or old.begin != spec.begin):
        refuse_the_past(spec.begin, "--begin", state.now)
    if (needs := spec.needs).reservation is None or (old and (old.needs, old.begin) == (needs, spec.begin)):
        return
    own = reservation_named(state, needs.reservation)
    if spec.begin is not None and spec.begin >= own.end:
        raise BadRequest(
            f"--begin is not before reservation {own.name} ends, at {format_time(own.end, zone=True)}"
        )
    if needs.each_node:
        raise BadRequest("--each-node and --reservation cannot be combined; give --nodes, or -n")
    booked = [state.nodes[node] for node in dict.fromkeys(card.node for card in own.cards)]
    nodes = [node for node in booked if is_wanted(node, needs)]
    if place(needs, state.calendar.own_cards(own.id).of_all([node.total() for node in nodes])) is None:
        wanted = gang_in_words(needs) if needs.ranks > 1 else one_rank(needs)
        where = " on the nodes that the job allows" if len(nodes) < len(booked) else ""
        raise BadRequest(
            f"reservation {own.name} can never hold {wanted}{where}; it has {cards_in_words(state, own)}"
        )


def check_update(state: PoolState, entry: OpenJob, new: JobSpec) -> None:
    """Refuse what `check_times` does, and an update with which a running job would outstay a booking."""
    job, old = entry.job, entry.job.spec
    check_times(state, new, old)
    if entry.live and new.needs.reservation != old.needs.reservation:
        raise Conflict(f"job {job.id} is running, so its reservation cannot be changed")
    if new.preemptible or new.needs.reservation:
        return
    for task in entry.live.values():
        began = task.attempt.started_at or state.now
        ends_at, ended_at = (began + (spec.time_limit or math.inf) for spec in (new, old))
        for booking in state.calendar.bookings_of((rank.place for rank in task.attempt.ranks), None):
            if ends_at > booking.start and (old.preemptible or ended_at <= booking.start):
                raise Conflict(
                    f"job {job.id} would then run into reservation {booking.name}, which starts at "
                    f"{format_time(booking.start, zone=True)}; with --preemptible it could run until then"
                )


def without_ended_reservation(state: PoolState, spec: JobSpec) -> JobSpec:
    if spec.needs.reservation is None or spec.needs.reservation in state.calendar.reservations:
        return spec
    return replace(spec, needs=replace(spec.needs, reservation=None))
