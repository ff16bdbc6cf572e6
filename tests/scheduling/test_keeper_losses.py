"""Which task is blamed when a node's keeper keeps dying."""

from hirsel.model.limits import MAX_KEEPER_LOSSES
from hirsel.model.messages import Reading
from hirsel.model.records import StopRequest
from hirsel.scheduling.lifecycle.keeper_losses import EARLY
from hirsel.scheduling.state import events
from rigs.core import node, pool_of, submitted


def lose_keeper(pool, times, after=1.0):
    for _ in range(times):
        for job in pool.core.state.jobs:
            pool.run(job)
        pool.now += after
        pool.handle(events.Left("n1"))
        pool.restart()
        pool.rejoin("n1", keeper=str(pool.now), same_boot=True)


def states(pool):
    return [pool.task(job).state for job in sorted(pool.jobs)]


def test_of_tasks_that_are_lost_alike_only_the_newest_is_blamed_at_a_time():
    pool = pool_of(node())
    for job in (1, 2, 3):
        pool.handle(submitted(job))

    lose_keeper(pool, MAX_KEEPER_LOSSES)
    assert states(pool) == ["queued", "queued", "failed"]
    lose_keeper(pool, MAX_KEEPER_LOSSES - 1)
    assert states(pool) == ["queued", "queued", "failed"]
    lose_keeper(pool, 1)
    assert states(pool) == ["queued", "failed", "failed"]


def test_a_task_that_came_after_the_first_loss_is_not_blamed():
    pool = pool_of(node())
    pool.handle(submitted(1, retries=3))
    lose_keeper(pool, 1)
    pool.handle(submitted(2))

    lose_keeper(pool, MAX_KEEPER_LOSSES)

    assert states(pool) == ["failed", "queued"] and "keeper died under it" in pool.task(1).reason


def test_a_task_that_is_given_out_again_at_once_is_not_counted_twice():
    pool = pool_of(node())
    pool.handle(submitted(1))
    pool.handle(submitted(2))

    for _ in range(MAX_KEEPER_LOSSES):
        pool.run(1), pool.run(2)
        for job in (1, 2):
            pool.end(job, code=143, halt=StopRequest("fault", "its node was shut down", keeper_lost=True))

    assert states(pool) == ["queued", "failed"]


def test_a_node_that_is_brought_down_on_purpose_is_no_tasks_fault():
    pool = pool_of(hello := node())
    pool.handle(submitted(1))

    for _ in range(MAX_KEEPER_LOSSES):
        pool.run(1)
        pool.report("n1", Reading(hello.reading.survey, leaving=True))
        pool.end(1, code=143, halt=StopRequest("fault", "its node was shut down", keeper_lost=True))
        pool.rejoin("n1")

    assert states(pool) == ["queued"]


def test_losses_that_are_far_apart_or_of_another_kind_do_not_add_up():
    pool = pool_of(node())
    pool.handle(submitted(1))

    lose_keeper(pool, 2 * MAX_KEEPER_LOSSES, after=EARLY + 1)
    lose_keeper(pool, MAX_KEEPER_LOSSES - 1)
    pool.run(1)
    pool.end(1, code=None, halt=StopRequest("fault", "its node rebooted"))
    lose_keeper(pool, MAX_KEEPER_LOSSES - 1)

    assert states(pool) == ["queued"]
