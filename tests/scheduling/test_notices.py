"""Which events are told to a job's owner, and which problems to administrators."""

import pytest

from hirsel.controller.notifications.alerts import FORGET_AFTER, LOST_AFTER, KnownProblems, problems_of
from hirsel.controller.notifications.wording import message_of
from hirsel.model.errors import BadRequest
from hirsel.model.jobs.notify import LONG_WAIT_SECONDS
from hirsel.model.quotas import Policy
from hirsel.scheduling.state import events
from rigs.core import gib, node, pool_of, submitted

URL = "json://127.0.0.1/"


def listening(cards=1):
    """Return a pool, and the list that gains each of its notices."""
    pool, notices = pool_of(node(cards=[gib(16)] * cards)), []
    take = pool.core.take_changes

    def take_and_keep():
        notices.extend((changes := take()).notices)
        return changes

    pool.core.take_changes = take_and_keep
    return pool, notices


def told(notices):
    return [(notice.job.id, notice.event) for notice in notices]


@pytest.mark.parametrize(
    ("wait", "chosen", "code", "expected"),
    [
        (1, None, 0, ["end"]),
        (LONG_WAIT_SECONDS, None, 0, ["start", "end"]),
        (1, "BEGIN", 1, ["start"]),
        (1, "fail", 0, []),
        (1, "failure, idle", 1, ["end"]),
        (1, "end", 1, ["end"]),
    ],
)
def test_only_the_chosen_events_are_told(wait, chosen, code, expected):
    pool, notices = listening()
    pool.handle(submitted(1, gpu=1))
    pool.handle(submitted(2, gpu=1, notify=URL, notify_on=chosen))

    pool.finish(1, seconds=wait)
    pool.finish(2, code=code)

    assert told(notices) == [(2, event) for event in expected]


def test_an_array_tells_of_its_first_preemption_alone():
    pool, notices = listening(cards=2)
    pool.handle(submitted(1, gpu=1, array="0-1", preemptible=True, notify=URL))
    pool.run(1, 0)
    pool.run(1, 1)

    pool.handle(submitted(2, gpu=2, priority=5))

    assert [pool.task(1, index).attempt.phase for index in (0, 1)] == ["stopping"] * 2
    (notice,) = notices
    title, body, _ = message_of(notice, notice.task, str)
    assert title.endswith("was preempted") and "it was preempted by job 2" in body
    assert pool.jobs[1].notified == ("preempt",)


def test_a_requeue_that_was_asked_for_is_not_called_a_preemption():
    pool, notices = listening()
    pool.handle(submitted(1, notify=URL))
    pool.run(1, 0)

    pool.handle(events.Requeued(1, reason="it was requeued by ada"))

    (notice,) = notices
    title, body, _ = message_of(notice, notice.task, str)
    assert title.endswith("was requeued") and "requeued by ada" in body


def test_the_time_that_a_job_ran_leaves_out_its_wait_between_attempts():
    pool, notices = listening()
    pool.handle(submitted(1, retries=1, notify=URL))
    pool.finish(1, code=1, seconds=10)
    pool.now += 3600
    pool.finish(1, seconds=20)

    assert message_of(notices[-1], pool.task(1), str).body.startswith("Its last attempt ran for 20s.")


def test_an_idle_warning_is_told_once():
    pool, notices = listening()
    pool.core.state.policy = Policy(idle_warn=10)
    pool.handle(submitted(1, gpu=1, notify=URL))
    pool.run(1)

    for _ in range(10):
        pool.now += 5
        pool.read(pool.nodes["n1"].cards[0].uuid, utilization=0)

    assert told(notices) == [(1, "idle")]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"notify_on": "end"}, "needs --notify"),
        ({"notify": URL, "notify_on": "preemt"}, "preempt"),
        ({"notify": [URL] * 9}, "the limit is 8"),
        ({"notify": URL + "a" * 3000}, "the limit is 2,048"),
        ({"notify": URL + "\nx"}, "on one line"),
        ({"notify": True}, "needs an Apprise URL"),
    ],
)
def test_bad_options_are_refused_by_their_cause(options, cause):
    with pytest.raises(BadRequest, match=cause):
        submitted(1, **options)


def test_a_lost_node_and_a_full_disk_are_reported_once_and_again_only_after_a_recovery():
    pool, known = pool_of(node()), KnownProblems([], 0)

    def news(now, disk=None):
        message = known.news(dict(problems_of(pool.core.state, disk)), now)
        return message and message.title

    pool.handle(events.Left("n1"))
    assert news(1) is None
    pool.wait(LOST_AFTER)
    assert [news(2), news(3)] == ["Hirsel: Node n1 is lost", None]

    assert "it is full" in news(4, "it is full")
    assert [news(5), news(6, "it is full"), news(7 + FORGET_AFTER)] == [None] * 3
    assert "it is full" in news(8 + FORGET_AFTER, "it is full")
