"""Nodes that are only lent, as a Slurm allocation's are."""

from hirsel.model.messages import Stop
from hirsel.scheduling.state import events
from rigs.core import node, pool_of, sent, started, submitted


def lent_for(seconds):
    pool = pool_of(node())
    pool.handle(events.DeadlineSet(pool.now + seconds))
    return pool


def test_a_job_that_would_pass_the_end_waits_until_there_is_more_time():
    pool = lent_for(3600)

    assert not started(pool.handle(submitted(1, time="2h")))
    for job, options in enumerate([{"time": "30m"}, {}, {"time": "2h", "preemptible": True}], 2):
        assert started(pool.handle(submitted(job, **options))) == [job]

    assert "passes the allocation's end" in pool.why_waiting(1)
    assert started(pool.handle(events.DeadlineSet(pool.now + 3 * 3600))) == [1]


def test_each_job_is_stopped_its_own_grace_before_the_end_and_spends_no_retry():
    pool = lent_for(1000)
    for job, grace in ((1, "100s"), (2, "10s"), (3, "1h")):
        pool.handle(submitted(job, grace=grace))
        pool.run(job)

    def stopped(seconds):
        return [order.halt.grace for _, order in sent(pool.wait(seconds), Stop)]

    assert [stopped(seconds) for seconds in (497, 1, 396, 1, 89, 1)] == [[], [497.5], [], [100], [], [10]]
    pool.end(1)
    task = pool.task(1)
    assert (task.state, task.failures, task.requeues) == ("queued", 0, 0)
    assert pool.why_waiting(1) == "the allocation is ending"
