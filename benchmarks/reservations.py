"""What reservations add to the cost of a scheduling pass."""

from __future__ import annotations

import contextlib
import random

from bench import compare, interleave, main, milliseconds, size, within
from long_queue import Core

from hirsel.model.errors import Conflict
from hirsel.model.jobs.spec import GpuRequest, ResourceRequest
from hirsel.model.reservations import Reservation
from hirsel.scheduling.state import events

BOOKINGS, QUEUED, EACH_ROUND = size((200, 1_000, 40), (20, 100, 5))
HOUR = 3600


def booked(nodes: int) -> Core:
    """Return a busy pool whose reservations lie anywhere in the coming two weeks, and some have begun."""
    core, dice = Core(0, nodes), random.Random(0)
    while (made := len(core.pool.state.calendar.reservations)) < BOOKINGS:
        start = dice.uniform(0, 14 * 24 * HOUR) if made >= nodes // 2 else 0.0
        needs = ResourceRequest(gpu=GpuRequest(cards=dice.choice([1, 1, 2, 4])), millicpus=0)
        end = start + dice.uniform(4, 24) * HOUR
        wanted = Reservation(id=made + 1, made_by="root", users=("user0",), needs=needs, start=start, end=end)
        with contextlib.suppress(Conflict):
            core.tell(events.Reserved(wanted))
    return fill(core)


def fill(core: Core) -> Core:
    core.tell(events.Paused("filling"))
    for _ in range(QUEUED):
        core.submit()
    core.tell(events.Paused(None))
    return core


def turn(core: Core) -> None:
    core.turn_over()
    core.tell(events.Ticked(30.0))


def _race(nodes: int) -> None:
    def mean(core: Core) -> float:
        return milliseconds(lambda: [turn(core) for _ in range(EACH_ROUND)]) / EACH_ROUND

    with_some, with_none = booked(nodes), fill(Core(0, nodes))
    ours, theirs = interleave(5, lambda: mean(with_some), lambda: mean(with_none))
    assert len(with_some.pool.state.calendar.reservations) == BOOKINGS
    measure = (
        f"An end, a submission, a tick and their passes, on {8 * nodes} cards with {BOOKINGS} reservations"
    )
    compare(measure, ours, "With none", theirs, " ms", within(2))


def small_pool() -> None:
    _race(4)


def large_pool() -> None:
    _race(size(32, 8))


if __name__ == "__main__":
    main(small_pool, large_pool)
