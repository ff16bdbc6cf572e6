"""These functions say which time, reservation or maintenance a job waits for."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from hirsel.model.dates import format_time
from hirsel.model.jobs.spec import JobSpec, ResourceRequest
from hirsel.model.reservations import Reservation
from hirsel.model.text import first_of
from hirsel.scheduling.placement.fit import place
from hirsel.scheduling.policy.booking import problem_of
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.resources.restriction import Restriction
from hirsel.scheduling.state.pool_state import PoolState

_MOST_NAMED = 2


def why_deferred(state: PoolState, spec: JobSpec) -> str | None:
    if (at := state.calendar.not_before(spec)) <= state.now:
        return None
    if at == spec.begin:
        return f"it is to begin at {format_time(at, zone=True)}"
    return f"reservation R{spec.needs.reservation} starts at {format_time(at, zone=True)}"


def with_closures(state: PoolState, needs: ResourceRequest, restriction: Restriction, reason: str) -> str:
    """Add the closures that keep a job out to the `reason` that would hold without them, or replace it."""
    nodes = state.candidates(needs)
    own = state.calendar.reservations.get(needs.reservation or 0)
    fits = place(needs, [node.free() for node in nodes]) is not None
    if fits and place(needs, [restriction.apply(node.free()) for node in nodes]) is not None:
        return reason
    causes = _first_few(_maintenance(state, needs, restriction, nodes))
    if own:
        causes += _within(state, own, restriction)
    else:
        causes += _first_few(_bookings(state, needs, restriction, nodes, of_cpus=False))
        if fits and not causes:
            causes = _first_few(_bookings(state, needs, restriction, nodes, of_cpus=True))
    return "; ".join(causes if fits and causes else [reason, *causes])


def _first_few(causes: Iterator[str]) -> list[str]:
    return list(dict.fromkeys(islice(causes, 8 * _MOST_NAMED)))[:_MOST_NAMED]


def _maintenance(
    state: PoolState, needs: ResourceRequest, restriction: Restriction, nodes: list[NodeLedger]
) -> Iterator[str]:
    for node in nodes:
        usable = needs.gpu_optional or node.total().ranks_that_fit(needs)
        if (
            node.id in restriction.nodes
            and usable
            and (restriction.only is None or node.id in restriction.only)
        ):
            yield f"node {node.name} takes only jobs that will end before it is drained{node.plan_in_words}"


def _bookings(
    state: PoolState, needs: ResourceRequest, restriction: Restriction, nodes: list[NodeLedger], of_cpus: bool
) -> Iterator[str]:
    """Yield the reservations that keep cards from the job, or else those that keep CPUs from it."""
    among = {node.id: node for node in nodes if node.id in restriction.cards}
    for _, card, booking in state.calendar.booked:
        if (node := among.get(card.node)) is None or card.uuid not in restriction.cards[node.id]:
            continue
        if of_cpus and node.free().ranks_that_fit(needs):
            yield f"reservation {booking.name} keeps CPUs on {node.name} {_span(state, booking)}"
        elif needs.gpu and any(x.card.uuid == card.uuid for x in node.total().usable(needs, needs.gpu)):
            yield f"reservation {booking.name} has cards on {node.name} {_span(state, booking)}"


def _span(state: PoolState, booking: Reservation) -> str:
    until = f"until {format_time(booking.end, zone=True)}"
    if booking.start <= state.now:
        return until
    return f"from {format_time(booking.start, zone=True)} {until}, and the job might not have ended by then"


def _within(state: PoolState, own: Reservation, restriction: Restriction) -> list[str]:
    """Say what keeps a job from the cards of its own reservation."""
    causes, jobs = [], set()
    for card in own.cards:
        node, later = state.nodes[card.node], state.calendar.next_booking(card, own.id)
        if later and card.uuid not in (restriction.only or {}).get(card.node, ()):
            causes.append(f"reservation {later.name} follows at {format_time(later.start, zone=True)}")
        if node.keeper is None:
            causes.append(f"node {node.name} is {node.state}")
        for each in node.job_allocations():
            if any(device.card_uuid == card.uuid for device in each.devices_on(node.id)):
                jobs.add(each.job)
    if jobs:
        causes.append(f"its cards are held by job{'s' * (len(jobs) > 1)} {first_of(sorted(jobs), 5)}")
    if problem := problem_of(state, own):
        causes.append(problem)
    return [f"it waits for room in reservation {own.name}", *dict.fromkeys(causes)]
