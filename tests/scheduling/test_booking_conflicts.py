"""Reservations beside prefilled work, a restored store and a step of the clock."""

import pytest

from hirsel.model.messages import Ordered, Started, Stop
from hirsel.model.timeline import ClockStep
from hirsel.scheduling.dispatch.pool_deadline import has_job_to_come
from hirsel.scheduling.policy.booking import problem_of
from hirsel.scheduling.resources.unknown_attempts import UnknownAttempt
from hirsel.scheduling.state import events
from rigs.core import FREEZE_AFTER, gib, node, pool_of, sent, started, submitted

HOUR = 3600


def pool_with(cards):
    return pool_of(node(cards=[gib(16)] * cards))


def come_back(pool, unknown=()):
    """The controller starts again, and the node says that job 1 still runs."""
    pool.restart()
    ticket = unknown[0].ticket if unknown else pool.ticket(1)
    hello = pool.hellos["n1"]
    hello.tickets, hello.reports = [ticket], [Started(ticket, 0, 100, pool.now)]
    return pool.handle(events.Joined(hello, FREEZE_AFTER, unknown, hello.reports if unknown else ()))


def problem(pool):
    return problem_of(pool.core.state, pool.reservations[1])


@pytest.mark.parametrize("spare", [0, 1])
def test_after_a_step_of_the_clock_the_booking_moves_or_waits_and_the_job_runs_on(spare):
    pool = pool_with(1 + spare)
    pool.handle(submitted(1, gpu=1, time="2h"))
    pool.run(1)
    pool.reserve(1, 3 * HOUR, 9 * HOUR)
    assert pool.booked(1) == pool.cards_of(1) and not problem(pool)

    step, attempt = ClockStep(2 * HOUR), pool.task(1).attempt
    pool.now, attempt.started_at = step.moved(pool.now), step.moved(attempt.started_at)
    orders = come_back(pool) + pool.wait(1) + pool.wait(HOUR)

    assert not sent(orders, Stop)
    assert started(pool.handle(submitted(2, gpu=1, reservation="R1"))) == [2] * spare
    if not spare:
        assert problem(pool).startswith("job 1 may run until") and pool.why_waiting(2)
        assert started(pool.end(1)) == [2]
    assert not problem(pool)


def test_a_restored_booking_moves_off_a_card_that_a_later_job_has():
    pool = pool_with(2)
    pool.handle(submitted(1, gpu=1))
    place = pool.task(1).attempt.ranks[0].place
    pool.finish(1)
    pool.reserve(1, HOUR, 2 * HOUR)
    assert pool.booked(1) == [taken := place.leases[0].card_uuid]

    come_back(pool, [UnknownAttempt(1000, Ordered(7, "later", 1000, [(1000, 0, 1)], {0: place}))])
    pool.wait(1)

    assert pool.booked(1) != [taken] and not problem(pool)


@pytest.mark.parametrize("rules", [{"time": "10s"}, {"preemptible": True, "grace": "4s"}])
def test_a_stream_of_prefilled_work_leaves_a_booked_card_in_time(rules):
    pool, options = pool_with(1), {"gpu": 1, "name": "sweep"} | rules
    pool.reserve(1, 30, HOUR)
    pool.handle(submitted(1, array="0-199", **options))
    pool.handle(submitted(100, gpu=1, reservation="R1"))
    start, tickets, prefilled = pool.reservations[1].start, pool.core.state.tickets, 0

    def run_one():
        task = tickets[min(tickets)]
        pool.finish(task.job, task.index, seconds=0.02)

    for _ in range(10):
        run_one()
    while pool.now < start - 1:
        prefilled += any(task.attempt.ahead for task in tickets.values())
        run_one() if tickets else None
        pool.wait(1)

    assert prefilled and not tickets and len(pool.core.state.jobs) > 1
    assert started(pool.wait(2)) == [100]


def test_a_pool_is_not_idle_while_a_job_waits_only_for_its_time():
    pool = pool_with(1)
    state = pool.core.state
    pool.handle(submitted(1, begin=pool.now + HOUR, time="1h"))
    assert has_job_to_come(state)

    for allocation, waits in ((0.5, False), (1.5, False), (2.5, True)):
        pool.handle(events.DeadlineSet(pool.now + allocation * HOUR))
        assert has_job_to_come(state) == waits
    pool.handle(events.Held(1, True))
    assert not has_job_to_come(state)
