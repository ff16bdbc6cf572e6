"""One job from start to end: its verdict, retries, and what its user may do to it."""

import pytest

from hirsel.model.errors import Conflict
from hirsel.model.messages import Ended, Ready, Retime, Returned, Started, Stop, Stored
from hirsel.model.records import Exit, StopRequest
from hirsel.scheduling.dispatch.explain import attempt_status
from hirsel.scheduling.state import events
from rigs.core import gib, node, pool_of, started, submitted


def one_running_one_waiting(**options):
    pool = pool_of(node(cpus=1))
    pool.handle(submitted(1, **options))
    pool.handle(submitted(2))
    pool.run(1)
    return pool


def test_a_job_runs_only_once_its_keeper_says_so():
    pool = pool_of(node())
    pool.handle(submitted(1))
    assert (pool.task(1).state, attempt_status(pool.core.state, pool.task(1))) == (
        "queued",
        "it is starting on n1",
    )

    pool.wait(1)
    pool.run(1)
    assert pool.task(1).state == "running"

    pool.wait(10)
    assert pool.end(1) == [("n1", Stored([(pool.ticket(1), 0)]))]
    job = pool.jobs[1]
    assert (job.outcome, job.submitted_at, job.started_at, job.ended_at) == ("succeeded", 1000, 1001, 1011)


def test_a_slow_clock_never_ends_a_job_before_it_was_submitted():
    pool = pool_of(node())
    pool.handle(submitted(1))
    pool.report("n1", Started(pool.ticket(1), 0, 100, at=5.0))
    pool.end(1, at=6.0)

    assert pool.jobs[1].submitted_at <= pool.jobs[1].started_at <= pool.jobs[1].ended_at


@pytest.mark.parametrize(
    ("exit", "reason"),
    [
        ({"code": 3}, "exited with status 3"),
        ({"code": 139, "signal": 11}, "was killed by SIGSEGV"),
        ({"code": 137, "signal": 9}, "was killed by SIGKILL, as happens when a machine runs out of RAM"),
        ({"code": 168, "signal": 40}, "was killed by signal 40"),
    ],
)
def test_a_failure_is_put_in_words(exit, reason):
    pool = one_running_one_waiting()
    pool.end(1, **exit)

    assert pool.ending(1) == ("failed", reason)
    assert pool.task(1).attempt.exit_code == exit["code"]


def test_retries_keep_the_jobs_turn_until_they_are_spent():
    pool = one_running_one_waiting(retries=2)

    assert [started(pool.finish(1, code=1)) for _ in range(3)] == [[1], [1], [2]]
    assert [attempt.number for attempt in pool.task(1).attempts] == [1, 2, 3]
    assert pool.jobs[1].outcome == "failed"


@pytest.mark.parametrize(
    ("exit", "reason"),
    [
        ({"code": 127, "problem": "no such program"}, "could not start on n1: no such program"),
        ({"code": 0, "halt": StopRequest("time", "it ran out of time")}, "it ran out of time"),
    ],
)
def test_what_a_retry_would_only_repeat_is_not_retried(exit, reason):
    pool = one_running_one_waiting(retries=2)

    assert started(pool.end(1, **exit)) == [2]
    assert pool.ending(1) == ("failed", reason)


def test_a_report_heard_twice_does_not_end_the_next_attempt():
    pool = one_running_one_waiting(retries=1)
    ended = Ended(pool.ticket(1), 0, Exit(at=pool.now, code=1))
    pool.report("n1", ended)

    assert pool.report("n1", ended) == [("n1", Stored([(ended.ticket, 0)]))]
    assert pool.task(1).under_way


def test_a_node_cannot_end_another_nodes_rank():
    pool = pool_of(node("a"), node("b"))
    pool.handle(submitted(1, on="a"))
    ticket = pool.ticket(1)

    pool.report("b", Ended(ticket, 0, Exit(at=pool.now, code=0)), Returned(ticket))

    assert pool.task(1).under_way and pool.ticket(1) == ticket


def test_a_cancelled_job_keeps_its_place_until_its_processes_are_gone():
    pool = one_running_one_waiting(retries=3, grace="9s")

    assert pool.handle(events.Cancelled(1)) == [
        ("n1", Stop(pool.ticket(1), StopRequest("cancel", "cancelled", 9)))
    ]
    assert attempt_status(pool.core.state, pool.task(1)) == "it is being stopped: cancelled"
    assert started(pool.end(1, code=0)) == [2]
    assert pool.ending(1) == ("cancelled", "cancelled")


def test_a_second_cancel_can_only_shorten_the_grace_time():
    pool = one_running_one_waiting()
    pool.handle(events.Cancelled(1, grace=10))

    assert pool.handle(events.Cancelled(1, grace=20)) == []
    assert [stop.halt.grace for _, stop in pool.handle(events.Cancelled(1, grace=0))] == [0]


@pytest.mark.parametrize(("code", "outcome"), [(0, "succeeded"), (1, "cancelled")])
def test_a_cancel_that_comes_too_late_undoes_no_success_and_allows_no_retry(code, outcome):
    pool = one_running_one_waiting(retries=3)
    pool.handle(events.Cancelled(1))

    assert started(pool.end(1, code=code, halt=None)) == [2]
    assert pool.jobs[1].outcome == outcome


def test_a_cancelled_job_that_waited_never_starts():
    pool = one_running_one_waiting()

    assert pool.handle(events.Cancelled(2)) == []
    assert pool.jobs[2].outcome == "cancelled"
    assert started(pool.finish(1)) == []


def test_a_held_job_waits_until_it_is_resumed():
    pool = one_running_one_waiting()
    pool.handle(events.Held(2, True))

    assert started(pool.finish(1)) == []
    assert pool.why_waiting(2) == "it is held; `hirsel resume 2` lets it start"
    assert started(pool.handle(events.Held(2, False))) == [2]


def test_an_ended_job_cannot_be_held():
    pool = one_running_one_waiting()
    pool.end(1)

    with pytest.raises(Conflict, match="hirsel retry 1"):
        pool.handle(events.Held(1, True))


def test_a_new_priority_moves_a_job_up():
    pool = one_running_one_waiting()
    pool.handle(submitted(3))
    pool.update(3, priority=1)

    assert started(pool.finish(1)) == [3]


def test_a_new_time_limit_reaches_the_running_rank():
    pool = one_running_one_waiting(time="1h")

    assert pool.update(1, time="2h") == [("n1", Retime(pool.ticket(1), 7200, 60))]


def test_a_smaller_request_starts_at_once():
    pool = pool_of(node(cards=[gib(16)]))
    pool.handle(submitted(1, gpu="10GB"))
    pool.handle(submitted(2, gpu="10GB"))

    assert started(pool.update(2, gpu="6GB")) == [2]


def test_retry_gives_an_updated_job_its_retries_again():
    pool = pool_of(node(cards=[gib(16)]))
    pool.handle(submitted(1, gpu="4GB", retries=1))
    pool.finish(1, code=1)
    pool.finish(1, code=1)
    assert pool.update(1, gpu="8GB") == []

    [(_, start)] = pool.retry(1)

    assert (start.tasks[0].attempt, start.places[0].leases[0].memory_bytes) == (3, gib(8))
    assert started(pool.finish(1, code=1)) == [1]


def test_an_attempt_goes_through_its_phases():
    pool = pool_of(node())
    pool.handle(submitted(1, ranks=2))
    phases = [pool.task(1).attempt.phase]
    for step in (
        lambda: pool.report("n1", Ready(pool.ticket(1), 29500)),
        lambda: pool.run(1),
        lambda: pool.handle(events.Cancelled(1)),
        lambda: pool.end(1),
    ):
        step()
        phases.append(pool.task(1).attempt.phase)

    assert phases == ["checking", "starting", "running", "stopping", "ended"]
