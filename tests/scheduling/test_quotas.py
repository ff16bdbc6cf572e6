"""Quotas of CPUs and RAM, quotas of groups, and requests that a quota can never allow."""

import itertools
import random

import pytest

from hirsel.devices.simulated.cards import new_card
from hirsel.devices.simulated.models import parse_cards
from hirsel.model.errors import BadRequest
from hirsel.model.messages import Stop
from hirsel.model.quotas import Quota, parse_quota
from hirsel.model.users import UserRecord
from hirsel.scheduling.dispatch import cycle
from hirsel.scheduling.policy.quotas import jobs_never_allowed
from hirsel.scheduling.state import events
from rigs.core import card, gib, node, pool_of, sent, started, submitted


def ration(pool, name, **fields):
    return pool.handle(events.QuotaSet(name, parse_quota(name, fields)))


def lab(cards=4, **fields):
    """Ada and Bob are in the group, and Eve is not."""
    pool = pool_of(node(cards=[gib(16)] * cards))
    pool.handle(events.UsersChanged([UserRecord(name, groups=("@lab",)) for name in ("ada", "bob")]))
    ration(pool, "@lab", **fields)
    return pool


def test_a_quota_keeps_what_is_not_named_and_lifts_what_is_none():
    first = parse_quota("ada", {"gpus": 1, "mem": "1GB", "offerings": {"a": 1, "b": 2}})
    second = parse_quota("ada", {"cpus": "0", "gpus": None, "offerings": {"gpu": 1, "A": "None"}}, first)

    assert second == Quota("ada", 1000, {"b": 2, "gpu": 1}, millicpus=0, memory_bytes=gib(1))
    assert parse_quota("ada", {"gpus": "none"}, second).millicards is None


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("ada", {}, "needs gpus, cpus, mem"),
        ("@", {"gpus": 1}, "must follow the @"),
        ("ada", {"cpus": -1}, "not a number of CPUs"),
        ("ada", {"mem": 64}, "did you mean 64GB"),
        ("ada", {"mem": "64"}, "did you mean 64GB"),
        ("ada", {"gpus": True}, "a number of cards"),
    ],
)
def test_a_wrong_quota_is_refused(name, fields, words):
    with pytest.raises(BadRequest, match=words):
        parse_quota(name, fields)


@pytest.mark.parametrize(
    ("limit", "each", "words"),
    [({"cpus": 4}, {"cpus": 2}, "4 CPUs"), ({"mem": "4GB"}, {"mem": "2GB"}, "4 GiB of RAM")],
)
def test_cpus_and_ram_are_limited_over_all_jobs_and_ranks(limit, each, words):
    pool = pool_of(node())
    ration(pool, "ada", **limit)

    assert [started(pool.handle(submitted(job, **each))) for job in (1, 2, 3)] == [[1], [2], []]
    assert f"it would pass the quota of ada, which is {words};" in pool.why_waiting(3)
    with pytest.raises(BadRequest, match=f"more than the quota of ada, which is {words}"):
        pool.handle(submitted(4, ranks=3, **each))
    assert started(pool.finish(1)) == [3]
    assert started(pool.handle(submitted(5, preemptible=True, **each))) == [5]


def test_a_job_that_waits_for_gpu_quota_keeps_no_cpus_from_a_job_without_one():
    pool = pool_of(node(cards=[gib(16)] * 2))
    ration(pool, "ada", gpus=1, cpus=2)
    for job in (1, 2):
        pool.handle(submitted(job, gpu=1))

    assert started(pool.handle(submitted(3))) == [3]


def test_a_groups_members_share_its_quota_as_they_come_and_go():
    pool = lab(gpus=2)
    for job, user in enumerate(("ada", "bob", "ada", "eve"), 1):
        assert started(pool.handle(submitted(job, user, gpu=1))) == [job] * (job != 3)
    assert "the quota of @lab, which is 2 GPUs" in pool.why_waiting(3)
    with pytest.raises(BadRequest, match="more than the quota of @lab"):
        pool.handle(submitted(5, "bob", gpu=3))

    assert started(pool.handle(events.UsersChanged([UserRecord("bob")]))) == [3]
    pool.handle(events.UsersChanged([UserRecord("eve", groups=("@lab",))]))
    pool.handle(submitted(6, gpu=1))
    assert not started(pool.finish(1)) and started(pool.finish(4)) == [6]


def test_a_members_sweep_does_not_starve_anothers_larger_job_of_the_groups_quota():
    pool = lab(gpus=2)
    pool.handle(submitted(1, gpu=1, array="0-99"))
    pool.handle(submitted(2, "bob", gpu=2))

    assert not started(pool.finish(1, 0)) and started(pool.finish(1, 1)) == [2]


def test_a_job_that_waits_for_its_users_own_quota_keeps_none_of_the_groups():
    pool = lab(gpus=2)
    ration(pool, "ada", gpus=1)
    for job in (1, 2):
        pool.handle(submitted(job, gpu=1, priority=5))

    assert started(pool.handle(submitted(3, "bob", gpu=1))) == [3]


def test_work_beyond_a_groups_quota_is_evicted_first_and_members_evict_no_more_than_they_may_hold():
    pool = lab(cards=2, gpus=1)
    for job, user in ((1, "ada"), (2, "bob")):
        pool.handle(submitted(job, user, gpu=1, preemptible=True))
        pool.run(job)
    ((_, stop),) = sent(pool.handle(submitted(3, "eve", gpu=1, preemptible=True)), Stop)
    assert stop.ticket == pool.ticket(2)

    pool = lab(cards=2, gpus=1)
    pool.handle(submitted(1, "eve", gpu=1, preemptible=True, array="0-1"))
    for index in (0, 1):
        pool.run(1, index)
    orders = pool.handle(submitted(2, "ada", gpu=1)) + pool.handle(submitted(3, "bob", gpu=1))
    assert len(sent(orders, Stop)) == 1


@pytest.mark.parametrize(
    ("limit", "refused", "allowed"),
    [
        ({"gpus": 0.2}, {"gpu": "3g.20gb"}, {"gpu": "1g.5gb"}),
        ({"gpus": 0.2}, {"gpu": "6GB", "isolated": True}, {"gpu": "4GB", "isolated": True}),
        ({"gpus": 0.3}, {"gpu": "1g.5gb", "ranks": 3}, {"gpu": "1g.5gb", "ranks": 2}),
        ({"offerings": {"7g.40gb": 0}}, {"gpu": "30GB", "on": "mig"}, {"gpu": "15GB", "on": "mig"}),
        ({"gpus": 0.5}, {"gpu": "12GB", "on": "small"}, {"gpu": "12GB", "on": "large"}),
        ({"gpus": 0}, {"gpu": "1MB"}, {"gpu": 1, "device_policy": "cuda-preferred"}),
        ({"cpus": 2}, {"each_node": True}, {"ranks": "2:3"}),
    ],
)
def test_what_a_quota_can_never_allow_is_refused_and_the_rest_starts(limit, refused, allowed):
    mig = [new_card(*each, 0, "") for each in parse_cards("a100-40gb+mig")]
    pool = pool_of(node("mig", mig), node("small", [gib(16)]), node("large", [card(gib(80), "H100")]))
    ration(pool, "ada", **limit)

    with pytest.raises(BadRequest, match="more than the quota of ada"):
        pool.handle(submitted(1, **refused))
    pool.handle(submitted(2, **allowed))
    assert pool.core.state.jobs[2].unplaced == 0


@pytest.mark.parametrize(
    "models", ["a100-40gb+mig", "a100-40gb+mig,a100-40gb", "a100-40gb+mig,a100-80gb+mig", "t4,h100-80gb"]
)
def test_in_an_idle_pool_a_request_for_a_slice_is_refused_or_starts(models):
    limits = [{"gpus": 0.1}, {"gpus": 0.2}, {"offerings": {"1g.5gb": 0}}, {"offerings": {"1g.10gb": 0}}]
    requests = [{"gpu": "7GB"}, {"gpu": "4GB"}, {"gpu": "4GB", "ranks": 2}]
    outcomes = set()
    for limit, request in itertools.product(limits, requests):
        pool = pool_of(*(node(f"n{at}", [new_card(*x, 0, "")]) for at, x in enumerate(parse_cards(models))))
        ration(pool, "ada", **limit)
        try:
            pool.handle(submitted(1, **request))
        except BadRequest as error:
            outcomes.add("refused" if "more than the quota" in str(error) else str(error))
        else:
            outcomes.add("waits" if pool.core.state.jobs[1].unplaced else "starts")

    assert outcomes == {"refused", "starts"}


def test_a_lowered_quota_names_the_jobs_that_it_can_never_allow_and_holds_up_no_others():
    pool = pool_of(node(cards=[gib(16)] * 2))
    for job, cards in enumerate((2, 2, 1, 2), 1):
        pool.handle(submitted(job, gpu=cards))
    pool.handle(events.Cancelled(4))

    ration(pool, "default", gpus=1)

    assert jobs_never_allowed(pool.core.state, "default") == [2]
    assert pool.why_waiting(2).startswith("it can never start within the quota of ada, which is 1 GPU")
    assert started(pool.finish(1)) == [3]
    with pytest.raises(BadRequest, match="more than the quota"):
        pool.retry(4)


@pytest.mark.parametrize("preemptible", [False, True])
@pytest.mark.parametrize("name", ["ada", "@lab"])
@pytest.mark.parametrize(
    "limit",
    [{"gpus": 1}, {"gpus": 8}, {"cpus": 1}, {"cpus": 9}, {"mem": "1GB"}, {"mem": "99GB"}, {"cpus": 0}],
    ids=str,
)
def test_a_pass_tries_as_many_jobs_however_many_sizes_wait_under_a_quota(
    name, limit, preemptible, monkeypatch
):
    def tried(sizes):
        core, jobs, key = lab(cards=1, gpus=99).core, [], cycle._Pass._key
        core.handle(submitted(1, gpu="16GB", mem="1GB"), 0.0)
        for job in range(2, 2 + sizes):
            options = {"gpu": f"{9000 + job}MB", "mem": f"{job}0MB", "preemptible": preemptible}
            core.handle(submitted(job, ("ada", "bob")[job % 2], **options), 1.0)
        core.handle(events.QuotaSet(name, parse_quota(name, limit)), 1.0)
        with monkeypatch.context() as patch:
            patch.setattr(cycle._Pass, "_key", lambda self, job: jobs.append(job) or key(self, job))
            assert started(core.handle(submitted(1000, "eve"), 2.0)) == [1000]
        return len(jobs)

    assert tried(24) == tried(60)


@pytest.mark.parametrize("seed", range(6))
def test_no_limit_is_ever_passed_and_every_job_that_was_taken_runs(seed):
    dice, pool = random.Random(seed), lab(gpus=2.5, cpus=7, mem="9GB")
    ration(pool, "default", gpus=2, cpus=5, mem="6GB")
    state = pool.core.state

    def finish_one():
        task = dice.choice(list(state.tickets.values()))
        pool.finish(task.job, task.index)

    for job in range(1, 50):
        options = {"cpus": dice.choice([1, 2, 5]), "mem": f"{dice.choice([0, 1, 3, 6])}GB"}
        options |= {"gpu": dice.choice([0, 0.5, "5GB", 1, 2]), "preemptible": dice.random() < 0.2}
        pool.handle(submitted(job, dice.choice(["ada", "bob", "eve"]), **options))
        if dice.random() < 0.5:
            finish_one()
        grants = [x for entry in state.jobs.values() for x in entry.grants.values() if not x.preemptible]
        for users, most in ((("ada", "bob"), (2500, 7000, gib(9))), (("ada",), (2000, 5000, gib(6)))):
            loads = [x.load for x in grants if x.holder.user in users]
            for field, limit in zip(("millicards", "millicpus", "memory_bytes"), most, strict=True):
                assert sum(getattr(load, field) for load in loads) <= limit
    while state.tickets:
        finish_one()
    assert not state.jobs
