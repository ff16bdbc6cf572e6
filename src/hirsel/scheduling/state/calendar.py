"""The calendar holds what is planned for a time: reservations, maintenance, and jobs that start no earlier.

Only the next closure of each card and node bears on what may start. Those are kept in order of time, so a
job's restriction is found by bisection, however many reservations there are.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from hirsel.model.jobs.spec import JobSpec
from hirsel.model.records import Job, Maintenance, Placement
from hirsel.model.reservations import BookedCard, Reservation
from hirsel.scheduling.resources.allocation import JobAllocation
from hirsel.scheduling.resources.restriction import UNRESTRICTED, Restriction

MARGIN = 2.0
"""A job must be gone this many seconds before a closure, since ticks and reports take time."""
_LATE_START = 60.0
"""A job that was placed in good time may overlap a booking by this much, having been slow to start."""
_MAX_CACHED = 1024
_start = attrgetter("start")


class CardClosure(NamedTuple):
    """The time from which a card is next booked."""

    start: float
    card: BookedCard
    reservation: Reservation


class NodeClosure(NamedTuple):
    """The time from which a node is under maintenance."""

    start: float
    node: str


class Length(NamedTuple):
    """What decides whether a job is gone before a closure."""

    limit: float
    grace: float
    preemptible: bool
    reservation: int | None


def length_of(spec: JobSpec) -> Length:
    return Length(spec.time_limit or math.inf, spec.grace, spec.preemptible, spec.needs.reservation)


ENDLESS = Length(math.inf, 0.0, False, None)
"""A lease has no end, and cannot be stopped."""


def notice_before(booking: Reservation, grace: float, own: Reservation | None) -> float:
    """Return how long before a booking a job that makes way for it is told to stop.

    That is its grace time, but at most half of the time that there was. Otherwise a job with a long grace
    time could not use the cards at all before a booking at short notice.
    """
    since = max(booking.placed_at, own.start) if own else booking.placed_at
    return min(grace, max(0.0, booking.start - since - MARGIN) / 2)


def outstays(grant: JobAllocation, booking: Reservation) -> bool:
    """Return whether a job that never agreed to make way runs into the booking.

    No pass brings that about, but a restored store or a step of the clock can. The booking then yields.
    """
    spec = grant.holder.spec
    if spec.preemptible or spec.needs.reservation:
        return False
    return (grant.start or 0.0) + (spec.time_limit or math.inf) > booking.start + _LATE_START


class Calendar:
    """The owner of the reservations that have not ended, and the index of all closures."""

    def __init__(self) -> None:
        self.reservations: dict[int, Reservation] = {}
        self.by_card: dict[BookedCard, list[Reservation]] = {}
        """Each card's reservations, the earliest first."""
        self.maintenance: dict[str, Maintenance] = {}
        """By node. The node's record is what is stored."""
        self.booked: list[CardClosure] = []
        """The next closure of each booked card, the earliest first."""
        self.planned: list[NodeClosure] = []
        """The closure of each node with planned maintenance, the earliest first."""
        self.due_at = math.inf
        """Nothing ends or begins before this time."""
        self.reviewed_at = -math.inf
        """When the reservations last had the chance to move."""
        self.stranded: set[int] = set()
        """The reservations that then had a bad card, and nowhere to go."""
        self._deferred: dict[int, float] = {}
        self._starts: list[tuple[float, int]] = []
        self._restrictions: dict[object, Restriction] = {}

    @property
    def has_closures(self) -> bool:
        return bool(self.booked or self.planned)

    def put(self, *reservations: Reservation) -> None:
        for reservation in reservations:
            self._forget(reservation.id)
            self.reservations[reservation.id] = reservation
            for card in reservation.cards:
                self.by_card[card] = sorted([*self.by_card.get(card, ()), reservation], key=_start)
            self.due_at = min(self.due_at, reservation.end)
        self._index()

    def remove(self, id: int) -> None:
        self._forget(id)
        self._index()

    def set_maintenance(self, node: str, maintenance: Maintenance | None) -> None:
        self.maintenance.pop(node, None)
        if maintenance:
            self.maintenance[node] = maintenance
            self.due_at = -math.inf
        self._index()

    def defers(self, job: Job, now: float) -> bool:
        """Return whether the job's time is yet to come. If so, `take_due_jobs` will return it then."""
        spec = job.spec
        if (spec.begin is None and spec.needs.reservation is None) or (at := self.not_before(spec)) <= now:
            return False
        if self._deferred.get(job.id) != at:
            self._deferred[job.id] = at
            heapq.heappush(self._starts, (at, job.id))
            self.due_at = min(self.due_at, at)
        return True

    def not_before(self, spec: JobSpec) -> float:
        own = self.reservations.get(spec.needs.reservation or 0)
        return max(spec.begin or -math.inf, own.start if own else -math.inf)

    def take_due_jobs(self, now: float) -> list[int]:
        """Return the deferred jobs whose time has come, and work out when something is next due."""
        due = []
        while self._starts and self._starts[0][0] <= now:
            at, job = heapq.heappop(self._starts)
            if self._deferred.get(job) == at:
                del self._deferred[job]
                due.append(job)
        times = [each.end for each in self.reservations.values()] + [at for at, _ in self._starts[:1]]
        times += [at for each in self.maintenance.values() for at in (each.start, each.end) if at]
        self.due_at = min((at for at in times if at > now), default=math.inf)
        return due

    def next_booking(self, card: BookedCard, own: int | None) -> Reservation | None:
        """Return the card's first reservation other than `own`."""
        return next((each for each in self.by_card.get(card, ()) if each.id != own), None)

    def bookings_of(self, places: Iterable[Placement], own: int | None) -> list[Reservation]:
        """Return the next reservation, other than `own`, of each card of these placements."""
        cards = (BookedCard(place.node, lease.card_uuid) for place in places for lease in place.leases)
        return [booking for card in cards if (booking := self.next_booking(card, own))]

    def restriction(self, length: Length, at: float) -> Restriction:
        """Return what a job of this length must keep off, if it starts at that time."""
        if not self.has_closures:
            return UNRESTRICTED
        gone_at = at + length.limit + MARGIN
        nodes = bisect_left(self.planned, gone_at, key=_start)
        own = self.reservations.get(length.reservation or 0)
        if own:
            first, cards = 0, tuple(card for card in own.cards if self._is_open(card, length, at, own))
        elif length.preemptible:
            reached = bisect_left(self.booked, gone_at, key=_start)
            first = bisect_right(self.booked, at + MARGIN, hi=reached, key=_start)
            soon = self.booked[first : bisect_right(self.booked, at + MARGIN + length.grace, key=_start)]
            cards = tuple(each.card for each in soon if not self._is_open(each.card, length, at, None))
        else:
            first, cards = bisect_left(self.booked, gone_at, key=_start), ()
        if not (own or first or cards or nodes):
            return UNRESTRICTED
        if (key := (bool(own), first, cards, nodes)) not in self._restrictions:
            if len(self._restrictions) >= _MAX_CACHED:
                self._restrictions.clear()
            named = _by_node([*(each.card for each in self.booked[:first]), *cards])
            planned = frozenset(each.node for each in self.planned[:nodes])
            self._restrictions[key] = Restriction({}, planned, named) if own else Restriction(named, planned)
        return self._restrictions[key]

    def own_cards(self, reservation: int | None) -> Restriction:
        """Return the restriction to a reservation's cards, whatever closures follow."""
        own = self.reservations.get(reservation or 0)
        return Restriction(only=_by_node(own.cards)) if own else UNRESTRICTED

    def allows(self, spec: JobSpec, places: Iterable[Placement], at: float) -> bool:
        """Return whether the job may start on these placements at that time."""
        return not self.has_closures or self.restriction(length_of(spec), at).allows(places)

    def _is_open(self, card: BookedCard, length: Length, at: float, own: Reservation | None) -> bool:
        """Return whether a job that can be stopped may start on the card."""
        if (booking := self.next_booking(card, own.id if own else None)) is None:
            return True
        left = booking.start - MARGIN - at
        return length.limit <= left or notice_before(booking, length.grace, own) < left

    def _forget(self, id: int) -> None:
        if old := self.reservations.pop(id, None):
            for card in old.cards:
                self.by_card[card].remove(old)
                if not self.by_card[card]:
                    del self.by_card[card]

    def _index(self) -> None:
        booked = (CardClosure(each[0].start, card, each[0]) for card, each in self.by_card.items())
        planned = (NodeClosure(each.start, node) for node, each in self.maintenance.items() if each.start)
        self.booked, self.planned = sorted(booked, key=_start), sorted(planned, key=_start)
        self._restrictions.clear()


def _by_node(cards: Iterable[BookedCard]) -> dict[str, frozenset[str]]:
    grouped: dict[str, set[str]] = {}
    for node, uuid in cards:
        grouped.setdefault(node, set()).add(uuid)
    return {node: frozenset(uuids) for node, uuids in grouped.items()}
