"""Requeuing on request, and holding single tasks of an array."""

import pytest
from msgspec.structs import replace

from hirsel.model.errors import Conflict, Denied
from hirsel.model.messages import Stop
from hirsel.model.records import StopRequest
from hirsel.scheduling.dispatch.causes import ending_cause, waiting_cause
from hirsel.scheduling.lifecycle import holding, requeuing
from hirsel.scheduling.state import events
from rigs.core import node, pool_of, sent, started, started_tasks, submitted


def running(cpus=1, **options):
    pool = pool_of(node(cpus=cpus))
    for index in started_tasks(pool.handle(submitted(1, **options))):
        pool.run(1, index)
    return pool


def hold(index, held=True, **fields):
    return events.Held(1, held, index=index, **fields)


@pytest.mark.parametrize(
    "ending",
    [
        {"code": 143},
        {"code": 0, "halt": None},
        {"code": 255, "halt": None},
        {"halt": StopRequest("time", "late")},
    ],
)
def test_a_requeued_task_starts_again_however_it_ends_and_spends_no_retry(ending):
    pool = running()

    assert sent(pool.handle(events.Requeued(1, reason="it was requeued by ada")), Stop)
    assert started(pool.end(1, **ending)) == [1]
    task = pool.task(1)
    assert (task.attempts[0].reason, task.failures, task.requeues) == ("it was requeued by ada", 0, 0)
    pool.finish(1)
    assert pool.ending(1) == ("succeeded", None)


def test_a_requeue_is_stored_and_keeps_dependents_waiting():
    pool = running(cpus=2)
    pool.handle(submitted(2, after="1"))
    pool.handle(events.Requeued(1))
    pool.restart()
    pool.rejoin("n1", tickets=[pool.ticket(1)])

    assert started(pool.end(1, halt=None)) == [1] and pool.jobs[2].awaiting == {1}


def test_cancelling_outweighs_a_requeue():
    pool = running()
    pool.handle(events.Requeued(1))
    pool.handle(events.Cancelled(1, reason="enough"))

    with pytest.raises(Conflict, match="being cancelled"):
        pool.handle(events.Requeued(1))
    assert not started(pool.end(1, code=143)) and pool.ending(1) == ("cancelled", "enough")


def test_what_cannot_be_requeued_is_refused(monkeypatch):
    pool = running(no_requeue=True, cpus=1)
    pool.handle(submitted(2))

    with pytest.raises(Conflict, match="--no-requeue"):
        pool.handle(events.Requeued(1))
    with pytest.raises(Conflict, match="is queued"):
        pool.handle(events.Requeued(2))
    monkeypatch.setattr(requeuing, "MAX_REQUEUED_ATTEMPTS", 1)
    with pytest.raises(Conflict, match="which is the limit"):
        running().handle(events.Requeued(1))


def test_an_ended_job_can_be_requeued_and_held_in_one_step():
    pool = running()
    pool.end(1, code=3)
    ended = events.Retried(replace(pool.jobs[1]), [replace(pool.task(1))])

    assert not started(pool.handle(events.Requeued(1, ended=ended, hold=hold(None))))
    assert started(pool.handle(hold(None, False))) == [1] and pool.task(1).attempt.number == 2


def test_one_task_is_requeued_and_held_while_the_others_go_on():
    pool = running(cpus=2, array="0-2")

    assert len(sent(pool.handle(events.Requeued(1, 1, hold=hold(1))), Stop)) == 1
    assert started_tasks(pool.end(1, 1, code=143)) == [2]
    assert not started(pool.end(1, 0))
    assert pool.core.why_waiting(1, 1) == "it is held; `hirsel resume 1.1` lets it start"
    assert started_tasks(pool.handle(hold(1, False))) == [1]


def test_a_held_task_is_passed_over_across_a_restart_until_its_array_is_resumed():
    pool = running(array="0-2")
    pool.handle(hold(1))
    pool.restart()
    pool.rejoin("n1", tickets=[pool.ticket(1)])
    pool.now += 10

    assert started_tasks(pool.end(1, 0)) == [2]
    assert not started(pool.finish(1, 2)) and "its queued tasks are held" in pool.why_waiting(1)
    assert started_tasks(pool.handle(hold(None, False))) == [1]


def test_one_task_of_a_held_array_can_be_resumed(monkeypatch):
    pool = running(array="0-3")
    pool.handle(hold(None))
    pool.end(1, 0)

    with monkeypatch.context() as patch, pytest.raises(Conflict, match="at most 1 tasks"):
        patch.setattr(holding, "MAX_HELD_TASKS", 1)
        pool.handle(hold(2, False))
    assert started_tasks(pool.handle(hold(2, False))) == [2]
    assert not started(pool.finish(1, 2))
    with pytest.raises(Conflict, match=r"job 1\.2 has ended"):
        pool.handle(hold(2))
    pool.handle(events.Cancelled(1, 1))
    pool.handle(events.Cancelled(1))
    assert (pool.jobs[1].cancelled, pool.jobs[1].held_tasks) == (2, set())


def test_a_user_cannot_resume_the_tasks_that_an_administrator_holds():
    pool = running(array="0-3")
    for event in (hold(1, binding=True), hold(2, binding=True), hold(1, False)):
        pool.handle(event)

    for index in (2, None):
        with pytest.raises(Denied):
            pool.handle(hold(index, False, by_admin=False))


def test_only_the_queued_tasks_can_be_cancelled():
    pool = running(array="0-3")

    assert not sent(pool.handle(events.Cancelled(1, only_queued=True)), Stop)
    assert (pool.jobs[1].cancelled, pool.task(1).cancelling) == (3, False)


def test_waits_and_endings_have_a_cause_in_one_word():
    pool = running(cpus=2, array="0-2%1")
    waiting = [{"cpus": 2}, {"cpus": 2}, {"after": "1"}, {"begin": pool.now + 60}, {}]
    for job, options in enumerate(waiting, 2):
        pool.handle(submitted(job, **options))
    pool.handle(events.Held(6, True))

    causes = [waiting_cause(pool.core.state, pool.jobs[job], False) for job in range(1, 7)]
    assert causes == ["max_parallel", "capacity", "turn", "dependency", "begin", "held"]
    for cause, ending in (
        ("time_limit", {"halt": StopRequest("time", "late")}),
        ("out_of_memory", {"oom_kills": 1}),
        ("fault", {"halt": StopRequest("fault", "lost")}),
        (None, {}),
    ):
        pool = running(no_requeue=True)
        pool.end(1, code=137, **ending)
        assert ending_cause(pool.task(1)) == cause
