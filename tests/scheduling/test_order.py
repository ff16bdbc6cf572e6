"""Who goes next: priorities, dependencies, and room kept for a job that waits."""

import pytest

from hirsel.model.errors import Conflict
from hirsel.scheduling.state import events
from rigs.core import gib, node, pool_of, started, stranger, submitted


def test_jobs_go_by_priority_and_then_by_age():
    pool = pool_of(node(cpus=1))
    for job, priority in enumerate([0, -1, 0, 5, 0, 5], start=1):
        pool.handle(submitted(job, priority=priority, mem=f"{job % 2}GB"))

    order = [1]
    while following := started(pool.finish(order[-1])):
        order += following

    assert order == [1, 4, 6, 3, 5, 2]


def test_a_small_job_may_use_what_the_waiting_one_will_not_need():
    pool = pool_of(node(cards=[gib(16)]))
    pool.handle(submitted(1, gpu="8GB"))
    pool.handle(submitted(2, gpu="12GB"))

    assert started(pool.handle(submitted(3, gpu="4GB"))) == [3]
    assert pool.handle(submitted(4, gpu="4GB")) == []
    assert pool.why_waiting(4) == "the free room is kept for job 2, ahead of it"
    assert started(pool.finish(1)) == [2]


def test_cpus_do_not_idle_while_a_job_waits_for_a_card():
    pool = pool_of(node(cards=[gib(16)], cpus=4))
    pool.handle(submitted(1, gpu=1))
    pool.handle(submitted(2, gpu=1, cpus=4))

    assert started(pool.handle(submitted(3, cpus=3))) == [3]
    assert started(pool.finish(1)) == []
    assert pool.handle(submitted(4)) == []
    assert started(pool.finish(3)) == [2]


def test_no_hold_is_made_for_a_job_that_waits_for_a_foreign_process():
    pool = pool_of(node(cards=[gib(16)]))
    pool.read("n1/0", stranger(gib(4)))
    pool.handle(submitted(1, gpu=1))

    assert started(pool.handle(submitted(2, gpu="8GB"))) == [2]


@pytest.mark.parametrize("event", [events.Cancelled(2), events.Held(2, True)])
def test_a_hold_is_freed_when_its_job_stops_waiting(event):
    pool = pool_of(node(cpus=2))
    for job, cpus in ((1, 1), (2, 2), (3, 1)):
        pool.handle(submitted(job, cpus=cpus))

    assert started(pool.handle(event)) == [3]


def test_a_higher_priority_may_take_held_capacity():
    pool = pool_of(node(cpus=2))
    pool.handle(submitted(1))
    pool.handle(submitted(2, cpus=2))

    assert started(pool.handle(submitted(3, priority=1))) == [3]


def test_a_job_waits_for_all_that_it_follows():
    pool = pool_of(node())
    pool.handle(submitted(1))
    pool.handle(submitted(2))

    assert pool.handle(submitted(3, after=1, after_any=2)) == []
    assert pool.why_waiting(3) == "waits for job 1 to succeed, and for 1 more"
    assert started(pool.finish(1)) == []
    assert pool.why_waiting(3) == "waits for job 2 to end"
    assert started(pool.finish(2, code=1)) == [3]


def test_a_failure_cancels_the_chain_behind_it():
    pool = pool_of(node())
    pool.handle(submitted(1))
    pool.handle(submitted(2, after=1))
    pool.handle(submitted(3, after=2))
    pool.handle(submitted(4, after_any=3))

    assert started(pool.finish(1, code=1)) == [4]
    assert pool.jobs[2].cancel_reason == "job 1, which it was to follow, failed"
    assert pool.jobs[3].cancel_reason == "job 2, which it was to follow, was cancelled"


def test_a_chain_longer_than_pythons_stack_is_cancelled():
    core = pool_of(node()).core  # unchecked, as checking every job after every event takes too long
    core.handle(submitted(1), 0)
    for job in range(2, 3000):
        core.handle(submitted(job, after=job - 1), 0)

    core.handle(events.Cancelled(2), 0)

    assert list(core.state.jobs) == [1]


@pytest.mark.parametrize(("code", "starts", "outcome"), [(0, [2], None), (1, [], "cancelled")])
def test_following_a_job_that_has_ended_is_decided_at_once(code, starts, outcome):
    pool = pool_of(node())
    pool.handle(submitted(1))
    pool.finish(1, code=code)

    assert started(pool.handle(submitted(2, after=1))) == starts
    assert pool.jobs[2].outcome == outcome


def test_a_dependency_outlasts_retries_and_a_restart():
    pool = pool_of(node())
    pool.handle(submitted(1, retries=1))
    pool.handle(submitted(2, after=1))
    assert started(pool.finish(1, code=1)) == [1]
    pool.restart()
    pool.rejoin("n1", tickets=[pool.ticket(1)])

    assert started(pool.finish(1)) == [2]


def test_a_broken_chain_is_retried_from_its_head():
    pool = pool_of(node())
    pool.handle(submitted(1))
    pool.handle(submitted(2, after=1))
    pool.finish(1, code=1)

    with pytest.raises(Conflict, match="retry that one first"):
        pool.retry(2)
    assert started(pool.retry(1) + pool.retry(2)) == [1]
    assert started(pool.finish(1)) == [2]
