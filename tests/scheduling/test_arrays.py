"""Arrays, and the short tasks that are sent ahead to follow one another on the same places."""

import pytest

from hirsel.model.messages import Recall, Returned, Stop
from hirsel.scheduling.state import events
from rigs.core import gib, node, pool_of, sent, started, started_tasks, submitted


def short_tasks(**options):
    """A pool whose one CPU has just run a task in a millisecond, and the tasks then sent to it."""
    pool = pool_of(node(cards=[gib(16)], cpus=1))
    pool.handle(submitted(1, array="0-199", **options))
    return pool, started_tasks(pool.finish(1, 0, seconds=0.001))


def test_tasks_start_in_order_as_capacity_comes():
    pool = pool_of(node(cpus=2))

    assert started_tasks(pool.handle(submitted(1, array="3-9:3,20"))) == [3, 6]
    assert started_tasks(pool.finish(1, 6)) == [9]
    assert started_tasks(pool.finish(1, 3)) == [20]


def test_a_huge_array_has_records_only_for_tasks_that_were_given_out():
    pool = pool_of(node(cpus=2))
    pool.handle(submitted(1, array="0-9999999"))
    pool.handle(events.Cancelled(1))

    assert len(pool.tasks) == 2
    assert pool.jobs[1].cancelled == 9_999_998


def test_the_limit_after_percent_holds_and_lets_others_by():
    pool = pool_of(node())

    assert started_tasks(pool.handle(submitted(1, array="0-9%2"))) == [0, 1]
    assert pool.why_waiting(1) == "at most 2 of its tasks may run at once"
    assert started(pool.handle(submitted(2))) == [2]
    assert started_tasks(pool.finish(1, 0)) == [2]


def test_the_limit_may_be_raised_and_lowered():
    pool = pool_of(node())
    pool.handle(submitted(1, array="0-9%1"))

    assert started_tasks(pool.update(1, max_parallel=3)) == [1, 2]
    pool.update(1, max_parallel=1)
    assert [started_tasks(pool.finish(1, index)) for index in (0, 1, 2)] == [[], [], [3]]


def test_only_the_failed_tasks_run_again():
    pool = pool_of(node())
    pool.handle(submitted(1, array="0-4"))
    for index in range(5):
        pool.finish(1, index, code=index % 2)
    assert (pool.jobs[1].outcome, pool.jobs[1].failed) == ("failed", 2)

    assert started_tasks(pool.retry(1, ["failed"])) == [1, 3]
    pool.finish(1, 1)
    pool.finish(1, 3)
    assert pool.jobs[1].outcome == "succeeded"


def test_one_task_may_be_cancelled_and_brought_back():
    pool = pool_of(node(cpus=2))
    pool.handle(submitted(1, array="0-3"))

    assert pool.handle(events.Cancelled(1, 2)) == []
    assert [stop.ticket for _, stop in sent(pool.handle(events.Cancelled(1, 1)), Stop)] == [pool.ticket(1, 1)]
    assert started_tasks(pool.finish(1, 1) + pool.finish(1, 0)) == [3]
    pool.finish(1, 3)
    assert (pool.jobs[1].outcome, pool.jobs[1].cancelled) == ("cancelled", 2)
    assert started_tasks(pool.retry(1)) == [1, 2]


def test_short_tasks_are_prefilled_on_one_grant():
    pool, tasks = short_tasks()

    assert len(tasks) > 10
    assert len({pool.task(1, index).attempt.grant for index in tasks}) == 1


def test_nothing_is_prefilled_that_could_not_be_requeued():
    assert short_tasks(no_requeue=True)[1] == [1]


@pytest.mark.parametrize("event", [events.Held(1, True), events.Cancelled(1)])
def test_tasks_prefilled_are_recalled(event):
    pool, _ = short_tasks()

    assert ("n1", Recall(1)) in pool.handle(event)


def test_a_task_that_is_given_back_loses_no_attempt():
    pool, tasks = short_tasks()
    pool.report("n1", *(Returned(pool.ticket(1, index)) for index in tasks[1:]))

    assert started_tasks(pool.finish(1, 1)) == [2]
    assert pool.task(1, 2).attempt.number == 1


@pytest.mark.parametrize(
    "interruption",
    [
        lambda pool: pool.handle(submitted(2, priority=1)),
        lambda pool: pool.handle(events.Drained("n1", True)),
        lambda pool: pool.read("n1/0", problem="it fell off the bus"),
    ],
)
def test_short_tasks_do_not_cling_to_their_place(interruption):
    pool, tasks = short_tasks(gpu="1GB")
    interruption(pool)

    orders = [order for index in tasks for order in pool.finish(1, index, seconds=0.001)]

    assert 1 not in started(orders)
