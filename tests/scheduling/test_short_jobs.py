"""Separate jobs that are alike and very short follow one another on one place."""

from dataclasses import replace

import pytest

from hirsel.model.messages import Recall, Returned
from hirsel.scheduling.state import events
from hirsel.scheduling.state.short_jobs import SHORT_IN_A_ROW
from rigs.core import gib, node, pool_of, started, submitted

FIRST = SHORT_IN_A_ROW + 1


def alike(job, **options):
    return submitted(job, **{"name": "sweep"} | options)


def after_short_jobs(length=SHORT_IN_A_ROW, seconds=0.001, waiting=3, **options):
    """On one CPU, job `length + 1` has the place, and some like it were submitted after it."""
    pool = pool_of(node(cpus=1, cards=[gib(16)]))
    for job in range(1, length + 1):
        pool.handle(alike(job, **options))
        pool.finish(job, seconds=seconds)
    later = range(length + 1, length + 2 + waiting)
    return pool, started([order for job in later for order in pool.handle(alike(job, **options))])


def holders(pool):
    return [holding.job for holding in pool.core.state.nodes["n1"].holdings.values()]


@pytest.mark.parametrize("options", [{}, {"gpu": "1GB"}, {"preemptible": True}])
def test_the_place_is_handed_from_each_to_the_next(options):
    pool, sent = after_short_jobs(**options)

    assert sent == list(range(FIRST, FIRST + 4))
    for job in sent:
        assert holders(pool) == [job]
        pool.finish(job, seconds=0.001)
    assert holders(pool) == []


@pytest.mark.parametrize("history", [{"length": SHORT_IN_A_ROW - 1}, {"seconds": 1}, {"no_requeue": True}])
def test_nothing_is_sent_ahead_without_proof_or_if_it_could_not_be_requeued(history):
    assert len(after_short_jobs(**history)[1]) == 1


@pytest.mark.parametrize("difference", [{"name": "other"}, {"user": "bob"}, {"time": "1h"}, {"mem": "1GB"}])
def test_a_job_that_differs_waits_and_is_not_passed(difference):
    pool, _ = after_short_jobs(waiting=0)

    assert not started(pool.handle(alike(FIRST + 1, **difference)) + pool.handle(alike(FIRST + 2)))
    assert started(pool.finish(FIRST, seconds=0.001)) == [FIRST + 1]


def test_jobs_behind_a_long_one_come_back_in_their_order_and_are_not_sent_again():
    pool, sent = after_short_jobs()
    pool.run(FIRST)

    assert not started(pool.report("n1", *(Returned(pool.ticket(job)) for job in reversed(sent[1:]))))
    assert holders(pool) == [FIRST]
    assert started(pool.finish(FIRST)) == [FIRST + 1]
    assert pool.task(FIRST + 1).attempt.number == 1


def test_cancelling_one_leaves_the_others_their_place():
    pool, sent = after_short_jobs()

    assert ("n1", Recall(sent[1])) in pool.handle(events.Cancelled(sent[1]))
    pool.report("n1", Returned(pool.ticket(sent[1])))
    pool.finish(FIRST, seconds=0.001)

    assert pool.task(sent[1]).state == "cancelled"
    assert holders(pool) == [sent[2]]


def test_prefilled_jobs_go_back_to_the_queue_when_the_pool_closes_even_if_they_had_just_begun():
    pool, (first, begun, *others) = after_short_jobs()

    stops = [order for _, order in pool.handle(events.Closing(grace=3))]
    pool.report("n1", *(Returned(pool.ticket(job)) for job in others))
    pool.finish(first)
    pool.finish(begun, code=143)

    assert [stop.halt.grace for stop in stops] == [3] * 3
    assert [pool.task(job).state for job in (begun, *others)] == ["queued"] * 3
    assert holders(pool) == []


def test_a_job_that_cannot_start_stops_the_prefilling():
    pool, _ = after_short_jobs(waiting=0)

    pool.end(FIRST, code=127)

    assert started(pool.handle(alike(FIRST + 1)) + pool.handle(alike(FIRST + 2))) == [FIRST + 1]


def test_only_the_job_whose_turn_it_is_decides_whether_the_place_can_be_preempted():
    pool, sent = after_short_jobs(gpu=1)
    state = pool.core.state

    pool.update(sent[1], preemptible=True)
    assert not state.ledger.preemptible and state.user("ada").non_preemptible.millicards == 1000

    pool.finish(FIRST, seconds=0.001)
    assert [grant.job for grant in state.ledger.preemptible.values()] == [sent[1]] and state.user(
        "ada"
    ).non_preemptible.millicards == 0


def test_a_restart_finds_one_place_held():
    pool, sent = after_short_jobs(gpu=1)

    pool.restart()
    pool.rejoin("n1", tickets=[pool.ticket(job) for job in sent])

    assert holders(pool) == [FIRST]
    assert pool.core.state.user("ada").held.millicards == 1000
    for job in sent:
        pool.finish(job, seconds=0.001)
    assert holders(pool) == []


@pytest.mark.parametrize(("size", "prefilled"), [(100_000, 5), (1_000_000, 0)])
def test_large_commands_are_prefilled_only_up_to_a_number_of_bytes(size, prefilled):
    pool, _ = after_short_jobs(waiting=0)

    large = [replace(alike(FIRST + n), command_bytes=size) for n in range(1, 40)]

    assert len(started([order for event in large for order in pool.handle(event)])) == prefilled
