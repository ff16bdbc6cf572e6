"""This module chooses a reservation's cards, or says why there are none and when there would be."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from hirsel.model.dates import format_time
from hirsel.model.errors import BadRequest
from hirsel.model.gpus.cards import Card
from hirsel.model.records import card_of
from hirsel.model.reservations import BookedCard, Reservation
from hirsel.model.text import counted, first_of
from hirsel.scheduling.policy.admission import refuse_the_impossible
from hirsel.scheduling.resources.allocation import JobAllocation
from hirsel.scheduling.resources.capacity import is_allowed
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.calendar import MARGIN, outstays
from hirsel.scheduling.state.pool_state import PoolState, PoolView

_MOST_NAMED = 3


class _Taken(NamedTuple):
    """A span of time in which a card cannot be booked, and the words that say why."""

    start: float
    end: float
    cause: str


@dataclass(slots=True)
class _Candidate:
    """A card of the kind that a reservation asks for."""

    id: BookedCard
    group: tuple[str, str]
    """Its node and vendor. The cards of one rank are all in one group."""
    card: Card
    taken: list[_Taken] = field(default_factory=list)
    disturbs: int = 0
    """How many jobs or outside users would still be on it at the reservation's start."""

    def clashes(self, start: float, end: float) -> list[_Taken]:
        return [each for each in self.taken if each.start < end and start < each.end]


class Booker:
    """The cards that could serve one reservation, each with the times at which it is taken."""

    def __init__(self, state: PoolState, wanted: Reservation) -> None:
        self._state, self._wanted, gpu = state, wanted, wanted.needs.gpu
        assert gpu is not None
        self._start = max(wanted.start, state.now)
        self._candidates: list[_Candidate] = []
        slices: list[int] = []
        for node in state.members():
            if is_allowed(node.record.info, wanted.needs.on):
                usable = Counter(each.card.uuid for each in node.total().usable(wanted.needs, gpu))
                self._candidates += _candidates_on(state, node, usable, wanted)
                slices += usable.values()
        self.count = len(wanted.cards) or math.ceil(gpu.cards / min(slices, default=1))
        self._span = _groups_needed(Counter(each.group for each in self._candidates), self.count)

    def check_possible(self) -> None:
        """Raise unless the empty pool has enough such cards."""
        needs = self._wanted.needs
        assert needs.gpu is not None
        if not self._candidates:
            refuse_the_impossible(self._state, replace(needs, gpu=replace(needs.gpu, cards=1)))
        if self._span == math.inf:
            raise BadRequest(
                f"{counted(self.count, 'card')} can never be booked; "
                f"the pool has {counted(len(self._candidates), 'such card')}"
            )

    def choose(self) -> tuple[BookedCard, ...] | None:
        """Return free cards on as few nodes as the empty pool would need."""
        chosen = _fewest_groups(self._free(), self.count)
        fits = len(chosen) == self.count and len({each.group for each in chosen}) <= self._span
        return _ids(chosen) if fits else None

    def replace(self, bad: Collection[BookedCard], in_use: bool) -> tuple[BookedCard, ...]:
        """Return the reservation's cards with as many of the bad ones replaced as can be.

        It stays on its nodes if it can, or else moves whole unless it is `in_use`, or else spreads.
        """
        good = [each for each in self._candidates if each.id in self._wanted.cards and each.id not in bad]
        kept = [card for card in self._wanted.cards if card not in bad]
        groups, models = {each.group for each in good}, self._models()
        spare = [each for each in self._free() if each.id not in self._wanted.cards]
        spare.sort(key=lambda each: each.card.model not in models)
        near = [each for each in spare if each.group in groups][: len(bad)]
        if len(near) < len(bad) and not in_use:
            whole = _fewest_groups(good + spare, self.count)
            if len(whole) == self.count and len({each.group for each in whole}) <= self._span:
                return _ids(whole)
        far = _fewest_groups([each for each in spare if each.group not in groups], len(bad) - len(near))
        found = [each.id for each in near + far]
        return (*kept, *found, *[card for card in self._wanted.cards if card in bad][len(found) :])

    def why_not(self) -> str:
        """Say what is in the way of the reservation."""
        start, end = self._start, self._wanted.end
        causes = [taken.cause for each in self._candidates for taken in each.clashes(start, end)]
        free, named = len(self._free()), list(dict.fromkeys(causes))
        lack = f"only {free} {'is' if free == 1 else 'are'} free" if free else "none is free"
        if free >= self.count:
            lack = f"those that are free are not on {counted(int(self._span), 'node')}"
        more = f"; and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
        return (
            f"{counted(self.count, 'card')} cannot be booked from {_at(start)} until {_at(end)}, "
            f"as {lack}: {'; '.join(named[:_MOST_NAMED])}{more}"
        )

    def advice(self, seconds: float) -> str:
        """Say when a reservation of this length could first be had, from its wanted start on."""
        edges: list[tuple[float, bool, tuple[str, str]]] = []
        for each in self._candidates:
            for first, last in _starts(each.taken, self._start, seconds):
                edges += [(first, False, each.group), (last, True, each.group)]
        free: Counter[tuple[str, str]] = Counter()
        for at, closes, group in sorted(edges):
            free[group] += -1 if closes else 1
            if not closes and _groups_needed(free, self.count) <= self._span:
                if at <= self._state.now:
                    return "The earliest time that would do is now."
                return f"The earliest time that would do is {_at(math.ceil(at))}."
        return "No time can be promised, since what is in the way has no known end."

    def _free(self) -> list[_Candidate]:
        free = (each for each in self._candidates if not each.clashes(self._start, self._wanted.end))
        # A card that is booked anyway is already closed to endless jobs, so it is the cheaper to book.
        return sorted(free, key=lambda each: (each.disturbs, each.id not in self._state.calendar.by_card))

    def _models(self) -> set[str]:
        return {each.card.model for each in self._candidates if each.id in self._wanted.cards}


def _at(at: float) -> str:
    return format_time(at, zone=True)


def _ids(chosen: list[_Candidate]) -> tuple[BookedCard, ...]:
    return tuple(each.id for each in sorted(chosen, key=lambda each: (each.group, each.card.index)))


def _groups_needed(sizes: Counter[tuple[str, str]], count: int) -> float:
    sums = accumulate(sorted(sizes.values(), reverse=True))
    return next((at for at, total in enumerate(sums, 1) if total >= count), math.inf)


def _fewest_groups(free: list[_Candidate], count: int) -> list[_Candidate]:
    """Take up to `count` of the cards, which come best first, from as few groups as can be."""
    groups: defaultdict[tuple[str, str], list[_Candidate]] = defaultdict(list)
    for each in free:
        groups[each.group].append(each)
    chosen: list[_Candidate] = []
    while groups and (left := count - len(chosen)):
        costs = {
            key: (-min(len(cards), left), sum(each.disturbs for each in cards[:left]))
            for key, cards in groups.items()
        }
        chosen += groups.pop(min(costs, key=costs.__getitem__))[:left]
    return chosen


def _starts(taken: list[_Taken], earliest: float, seconds: float) -> Iterator[tuple[float, float]]:
    """Yield each range of times from which a card is free for so many seconds."""
    for each in sorted(taken):
        if each.start - seconds >= earliest:
            yield earliest, each.start - seconds
        earliest = max(earliest, each.end)
    if earliest < math.inf:
        yield earliest, math.inf


def _candidates_on(
    state: PoolState, node: NodeLedger, usable: Collection[str], wanted: Reservation
) -> list[_Candidate]:
    found: dict[str, _Candidate] = {}
    for account in node.accounts():
        if (card := account.card).uuid not in usable:
            continue
        each = found[card.uuid] = _Candidate(BookedCard(node.id, card.uuid), (node.id, card.vendor), card)
        each.disturbs, each.taken = int(account.disturbed), list(_outages(node, card))
        if node.keeper is None:
            each.taken.append(_Taken(-math.inf, math.inf, f"node {node.name} is {node.state}"))
        for other in state.calendar.by_card.get(each.id, ()):
            if other.id != wanted.id:
                cause = f"reservation {other.name} lasts from {_at(other.start)} until {_at(other.end)}"
                each.taken.append(_Taken(other.start, other.end, cause))
    for lease in node.loans.values():
        for held in (card_of(device, node.record.cards) for device in lease.leases):
            if held and held.uuid in found:
                cause = f"card {held.index} on {node.name} is leased to {lease.who}"
                found[held.uuid].taken.append(_Taken(-math.inf, math.inf, cause))
    for allocation in node.job_allocations() if found else ():
        spec = allocation.holder.spec
        if spec.needs.reservation == wanted.id:
            continue
        ends_at, firm = _ends_at(state, allocation), _firm_until(state, allocation)
        for uuid in {device.card_uuid for device in allocation.devices_on(node.id)} & found.keys():
            found[uuid].disturbs += ends_at + spec.grace > wanted.start
            if firm:
                found[uuid].taken.append(firm)
    return list(found.values())


def _ends_at(state: PoolView, allocation: JobAllocation) -> float:
    """Return when the allocation's job reaches its time limit."""
    starts = (state.tickets[ticket].attempt.started_at or state.now for ticket in allocation.tickets)
    return max(starts, default=state.now) + (allocation.holder.spec.time_limit or math.inf)


def _firm_until(state: PoolView, allocation: JobAllocation) -> _Taken | None:
    """Return the time for which a job cannot be made to leave its cards."""
    spec, attempts = allocation.holder.spec, [state.tickets[ticket].attempt for ticket in allocation.tickets]
    if spec.preemptible or (attempts and all(attempt.halt for attempt in attempts)):
        return None
    end = math.ceil(_ends_at(state, allocation) + MARGIN) if spec.time_limit else math.inf
    if own := state.calendar.reservations.get(spec.needs.reservation or 0):
        end = min(end, own.end)
    how_long = f"may run until {_at(end)}" if end < math.inf else "has no time limit and is not preemptible"
    return _Taken(-math.inf, end, f"job {allocation.job} {how_long}")


def _outages(node: NodeLedger, card: Card) -> Iterator[_Taken]:
    """Yield the times at which no job at all can start on the card."""
    record, planned = node.record, node.record.maintenance
    if not card.healthy:
        yield _Taken(-math.inf, math.inf, f"card {card.index} on {node.name} is unhealthy")
    if record.removed or record.dead:
        yield _Taken(
            -math.inf, math.inf, f"node {node.name} {'was removed' if record.removed else 'is ' + node.state}"
        )
    if planned or record.draining:
        start = planned.start if planned and planned.start and not record.draining else -math.inf
        cause = (
            f"node {node.name} {'is draining' if record.draining else 'will be drained'}{node.plan_in_words}"
        )
        yield _Taken(start, (planned and planned.end) or math.inf, cause)


def bad_cards(state: PoolView, reservation: Reservation) -> dict[BookedCard, str]:
    """Return the reservation's cards that it will not be able to use, each with the reason."""
    bad, start = {}, max(reservation.start, state.now)
    for booked in reservation.cards:
        node = state.nodes[booked.node]
        if (card := node.card(booked.uuid)) is None:
            bad[booked] = f"a card has gone from {node.name}"
            continue
        for outage in _outages(node, card):
            if outage.start < reservation.end and start < outage.end:
                bad[booked] = outage.cause
        for grant in _grants_on(node, card):
            if outstays(grant, reservation) and (firm := _firm_until(state, grant)):
                bad.setdefault(booked, firm.cause)
    return bad


def _grants_on(node: NodeLedger, card: Card) -> Iterator[JobAllocation]:
    """Yield what runs on the card, with the attempts that the store does not know."""
    for account in node.accounts():
        if account.card.uuid == card.uuid:
            yield from (node.holdings[id] for id, _ in account.granted if id in node.holdings)
    for each in filter(None, (attempt.allocation for attempt in node.unknown.values())):
        if any(device.card_uuid == card.uuid for device in each.devices_on(node.id)):
            yield each


def problem_of(state: PoolView, reservation: Reservation) -> str | None:
    """Say why the reservation lacks some of its cards, if it does."""
    causes = list(dict.fromkeys(bad_cards(state, reservation).values()))
    return f"{first_of(causes, _MOST_NAMED)}, and no other card is free to take its place" if causes else None


def cards_in_words(state: PoolView, reservation: Reservation) -> str:
    """Describe the cards, as in `2 cards on gpu1`."""
    counts = Counter(state.nodes[card.node].name for card in reservation.cards)
    return first_of([f"{counted(count, 'card')} on {name}" for name, count in counts.items()], 5)
