"""What an administrator has decided holds, and a suspended or removed user starts nothing."""

import pytest

from hirsel.model.errors import Denied
from hirsel.model.jobs.options import UPDATABLE, update_spec
from hirsel.model.users import Suspension, UserRecord
from hirsel.scheduling.policy import admin_decisions
from hirsel.scheduling.state import events
from rigs.core import gib, node, pool_of, started, submitted


@pytest.fixture
def pool():
    """Job 1 takes every CPU, so the others wait."""
    pool = pool_of(node(cards=[gib(16)] * 2, cpus=4))
    pool.handle(submitted(1, "bob", cpus=4))
    return pool


def update(pool, job, admin, **options):
    record = pool._record(job)
    spec = update_spec(record.spec, options)
    pool.handle(events.Updated(record, spec, admin, list(options) if admin else ()))


def retry(pool, job, admin, skipped=None):
    return pool.handle(events.Retried(pool._record(job), [], skipped, by_admin=admin))


def test_a_hold_outlasts_the_users_hold_resume_cancel_and_retry_and_a_restart(pool):
    pool.handle(submitted(2))
    pool.handle(events.Held(2, True, binding=True))
    pool.finish(1)
    pool.handle(events.Held(2, True, by_admin=False))
    pool.handle(events.Cancelled(2))
    assert not started(retry(pool, 2, admin=False))
    pool.restart()
    pool.rejoin("n1")

    with pytest.raises(Denied, match="only an administrator can resume it"):
        pool.handle(events.Held(2, False, by_admin=False))
    assert "held by an administrator" in pool.why_waiting(2)
    assert started(pool.handle(events.Held(2, False))) == [2] and pool.jobs[2].decisions is None


@pytest.mark.parametrize(
    ("option", "set", "more", "less"),
    [
        ("time", "1h", "61m", "5m"),
        ("time", "1h", "none", "5m"),
        ("priority", -5, 0, -9),
        ("grace", "5s", "60s", "1s"),
        ("retries", 1, 2, 0),
        ("max_parallel", 2, 3, 1),
        ("cpus", 2, 3, 1),
        ("mem", "2GB", "3GB", "1GB"),
    ],
)
def test_a_user_may_choose_less_than_was_set_and_never_more(pool, option, set, more, less):
    pool.handle(submitted(2, array="0-9"))
    update(pool, 2, True, **{option: set})

    for value in (less, set):
        update(pool, 2, False, **{option: value}, name="mine")
        with pytest.raises(Denied, match="only an administrator can raise it"):
            update(pool, 2, False, **{option: more})
    update(pool, 2, True, **{option: more})


@pytest.mark.parametrize(
    ("set", "undoing"),
    [({"preemptible": True}, {"preemptible": False}), ({"gpu": 0}, {"device_policy": "cuda-required"})],
)
def test_a_choice_that_was_made_for_a_user_stays(pool, set, undoing):
    pool.handle(submitted(2, gpu=1))
    update(pool, 2, True, **set)

    with pytest.raises(Denied, match="only an administrator can change it"):
        update(pool, 2, False, **undoing)
    update(pool, 2, False, time="9h", priority=3)


def test_every_changeable_option_but_the_name_has_a_rule():
    assert admin_decisions._AMOUNTS.keys() | admin_decisions._CHOICES.keys() == set(UPDATABLE) - {"name"}


def test_what_was_cancelled_is_retried_only_by_an_administrator(pool):
    pool.handle(submitted(2, array="0-3"))
    pool.handle(events.Cancelled(2, 1, binding=True))
    pool.handle(events.Cancelled(2))

    for skipped in (None, [1]):
        with pytest.raises(Denied, match=r"cancelled task 2\.1"):
            retry(pool, 2, False, skipped)
    retry(pool, 2, False, [0])
    pool.handle(events.Cancelled(2, binding=True))
    retry(pool, 2, True, [2])
    with pytest.raises(Denied, match="cancelled job 2"):
        retry(pool, 2, False, [3])
    retry(pool, 2, True)
    assert pool.jobs[2].decisions is None and pool.jobs[2].unfinished == 4


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (UserRecord("ada", suspension=Suspension("root", 0.0, "private")), "the user ada is suspended"),
        (UserRecord("ada", 1000, removed=True), "the user ada no longer has an account"),
    ],
)
def test_a_barred_users_jobs_wait_and_hold_up_nobody(pool, record, reason):
    pool.handle(submitted(2, cpus=3))
    pool.handle(submitted(3, after=[1]))
    pool.handle(submitted(4, "bob", cpus=4, priority=-1))

    pool.handle(events.UsersChanged([record]))

    assert started(pool.finish(1)) == [4] and not started(pool.finish(4))
    assert pool.why_waiting(2) == pool.why_waiting(3) == reason
    assert started(pool.handle(events.UsersChanged([UserRecord("ada")]))) == [2, 3]
