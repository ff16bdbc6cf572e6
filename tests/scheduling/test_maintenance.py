"""Drains that are planned for a time."""

import pytest

from hirsel.model.dates import format_time
from hirsel.model.errors import BadRequest
from hirsel.model.messages import Stop
from hirsel.scheduling.state import events
from rigs.core import node, pool_of, sent, started, submitted

HOUR = 3600


def test_until_then_the_node_takes_only_jobs_that_will_end():
    pool = pool_of(node())
    pool.drain("n1", at=HOUR, until=2 * HOUR, reason="new fans")
    start, end = (format_time(pool.now + each, zone=True) for each in (HOUR, 2 * HOUR))
    jobs = [{"time": "2h"}, {}, {"preemptible": True}, {"time": "30m"}]
    orders = [x for job, options in enumerate(jobs, 1) for x in pool.handle(submitted(job, **options))]

    assert started(orders) == [4]
    for job in (1, 2, 3):
        assert pool.why_waiting(job).endswith(f"before it is drained from {start} until {end} (new fans)")
    pool.finish(4)
    assert started(pool.wait(HOUR)) == []
    assert pool.why_waiting(1) == f"node n1 is draining from {start} until {end} (new fans)"
    pool.restart()
    assert started(pool.rejoin("n1")) == []
    assert sorted(started(pool.wait(HOUR))) == [1, 2, 3]
    assert pool.nodes["n1"].maintenance is None


def test_the_rest_are_stopped_with_their_grace_time_and_move():
    pool = pool_of(node("a"))
    pool.handle(submitted(1, grace="10m"))
    pool.handle(submitted(2, time="58m", grace="10m"))
    pool.run(1)
    pool.run(2)
    pool.handle(events.Joined(node("b")))
    pool.drain("a", at=HOUR, reason="new fans")

    assert sent(pool.wait(HOUR - 603), Stop) == []
    [(_, stop)] = sent(pool.wait(1), Stop)
    assert (stop.ticket, stop.halt.grace) == (pool.ticket(1), 600) and "new fans" in stop.halt.reason
    assert started(pool.end(1)) == [1]
    assert (pool.nodes_of(1), pool.task(1).requeues, pool.task(1).failures) == (["b"], 0, 0)


def test_a_drain_with_no_start_stops_nothing_and_may_end_by_itself():
    pool = pool_of(node())
    pool.handle(submitted(1))
    pool.drain("n1", until=HOUR)

    assert started(pool.handle(submitted(2, time="1m"))) == []
    assert sent(pool.wait(HOUR - 1), Stop) == []
    assert started(pool.wait(1)) == [2]


def test_a_plan_can_be_put_off_or_called_off():
    pool = pool_of(node())
    pool.drain("n1", at=0)
    pool.handle(submitted(1, time="30m"))
    pool.handle(submitted(2))

    assert started(pool.drain("n1", at=HOUR)) == [1]
    assert started(pool.handle(events.Drained("n1", False))) == [2]
    assert sent(pool.wait(2 * HOUR), Stop) == []


def test_a_job_behind_a_slightly_longer_one_says_so():
    pool = pool_of(node())
    pool.drain("n1", at=HOUR)
    pool.handle(submitted(1, time="61m"))
    pool.handle(submitted(2, time="59m"))

    assert pool.why_waiting(2).startswith("it is behind job 1, which asks for nearly the same: node n1 takes")


@pytest.mark.parametrize(
    ("times", "said"),
    [
        ({"at": -60}, "--at .* is in the past"),
        ({"until": -60}, "--until .* is in the past"),
        ({"at": 120, "until": 60}, "is not after --at"),
    ],
)
def test_bad_times_are_refused(times, said):
    with pytest.raises(BadRequest, match=said):
        pool_of(node()).drain("n1", **times)
