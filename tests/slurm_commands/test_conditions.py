"""The waits that `--dependency` makes beyond `--after` and `--after-any`, in the scheduler alone."""

import contextlib
import random

import pytest
from msgspec.structs import replace

from hirsel.model.errors import BadRequest, Conflict
from hirsel.model.jobs.spec import Condition
from hirsel.model.jobs.submission import parse_submission
from hirsel.scheduling.dispatch.causes import waiting_cause
from hirsel.scheduling.state import events
from rigs.core import node, pool_of, started, started_tasks, submitted


@pytest.fixture
def pool():
    pool = pool_of(node())
    pool.handle(submitted(1, array="0-3", max_parallel=3, no_requeue=True))
    return pool


def follow(pool, job, *conditions, array=None, **fields):
    spec = replace(submitted(job, array=array, no_requeue=True).spec, conditions=conditions, **fields)
    return pool.handle(events.Submitted(job, "ada", spec))


def restart(pool):
    pool.restart()
    pool.rejoin("n1", tickets=list(pool.core.state.tickets))


def test_each_task_follows_its_counterpart_or_else_the_whole_array(pool):
    pool.finish(1, 0)
    assert started_tasks(follow(pool, 2, array="0-2,9", after_each=(1,))) == [0]
    restart(pool)
    assert pool.why_waiting(2) == "waits for job 1.1 to succeed"
    assert waiting_cause(pool.core.state, pool.jobs[2], False) == "dependency"
    assert started_tasks(pool.finish(1, 2)) == [2]
    pool.finish(1, 1, code=1)
    assert pool.ending(2, 1) == ("cancelled", "job 1.1, which it was to follow, failed")
    assert pool.task(2, 9).state == "queued"
    pool.finish(1, 3)
    assert pool.ending(2, 9) == ("cancelled", "job 1, which it was to follow, failed")
    pool.retry(1)
    assert not started(pool.retry(2))
    assert started_tasks(pool.finish(1, 1)) == [1, 9]


def test_resuming_a_task_does_not_end_its_wait_nor_does_the_end_of_its_wait_resume_it(pool):
    follow(pool, 2, array="0-1", after_each=(1,))
    pool.handle(events.Held(2, True, index=0))
    assert not started(pool.handle(events.Held(2, False, index=1)))
    assert 2 not in started(pool.finish(1, 0))
    assert started_tasks(pool.handle(events.Held(2, False))) == [0]


@pytest.mark.parametrize("index", [3, None])
def test_a_task_that_is_cancelled_before_it_has_a_record_is_heard_of(pool, index):
    follow(pool, 2, Condition(1, 3))
    follow(pool, 3, Condition(1, 3, "fail"))
    assert started(pool.handle(events.Cancelled(1, index))) == [3]
    assert pool.jobs[2].cancel_reason == "job 1.3, which it was to follow, was cancelled"
    with pytest.raises(Conflict, match="retry that one first"):
        pool.retry(2)


def test_one_of_several_is_enough_and_only_the_loss_of_all_cancels(pool):
    follow(pool, 2, Condition(1, 0), Condition(1, 1), any_condition=True)
    follow(pool, 3, Condition(1, 0), Condition(1, 1, "fail"), any_condition=True)
    assert pool.why_waiting(2) == "waits for job 1.0 to succeed, or for 1 more"
    pool.finish(1, 0, code=1)
    restart(pool)
    assert [pool.jobs[job].outcome for job in (2, 3)] == [None, None]
    assert started(pool.finish(1, 1)) == [2]
    assert pool.jobs[3].outcome == "cancelled"


def test_an_array_has_started_when_all_its_tasks_have_and_a_delay_counts_from_then(pool):
    follow(pool, 2, Condition(1, None, "start"))
    follow(pool, 3, Condition(1, None, "start", 60))
    pool.run(1, 1), pool.run(1, 2), pool.finish(1, 0)
    assert (2, 0) not in pool.tasks
    pool.run(1, 3)
    assert pool.task(2).under_way
    assert started(follow(pool, 4, Condition(1, None, "start"), Condition(99), Condition(1, 77))) == [4]
    assert (started(pool.wait(59)), started(pool.wait(2))) == ([], [3])


@pytest.mark.parametrize("seed", range(12))
def test_no_job_waits_for_ever(pool, seed):
    chance = random.Random(seed)
    for _ in range(60):
        last, state = max(pool.jobs), pool.core.state
        other, index, choice = chance.randint(1, last), chance.choice([None, 0, 1, 2]), chance.randrange(7)
        if choice < 2:
            kinds = chance.sample(["start", "end", "succeed", "fail"], chance.randrange(3))
            wanted = [Condition(chance.randint(1, last), chance.choice([None, 0, 2]), kind) for kind in kinds]
            fields = {"after_each": (other,) * choice, "any_condition": chance.random() < 0.4}
            follow(pool, last + 1, *wanted, array=chance.choice(["0-2", "1-4"]), **fields)
        elif choice == 2:
            pool.handle(events.Cancelled(other, index))
        elif choice == 3:
            with contextlib.suppress(Conflict):
                pool.retry(other) if pool.jobs[other].failed + pool.jobs[other].cancelled else restart(pool)
        elif state.tickets:
            task = chance.choice(list(state.tickets.values()))
            pool.finish(task.job, task.index, code=int(chance.random() < 0.2))
    while task := next(iter(pool.core.state.tickets.values()), None):
        pool.finish(task.job, task.index)
    assert not pool.core.state.jobs and not pool.core.state.watchers


@pytest.mark.parametrize(
    ("array", "batch"),
    [
        ("0-20000", {"after_each": [1]}),
        (None, {"after_each": [1]}),
        (None, {"conditions": [{"job": 10**18}]}),
        (None, {"conditions": [{"job": 1, "event": "finish"}]}),
        (None, {"conditions": [{"job": 1, "delay": -1}]}),
    ],
)
def test_bad_waits_are_refused(array, batch):
    with pytest.raises(BadRequest, match=r"batch: |task by task"):
        parse_submission({"command": ["true"], "cwd": "/", "options": {"array": array}, "batch": batch})
