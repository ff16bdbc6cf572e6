"""Fair turns, quotas, backfill and preemption."""

import random

import pytest

from hirsel.model.errors import BadRequest, Conflict
from hirsel.model.jobs.options import update_spec
from hirsel.model.messages import Ended, Progressed, Stop
from hirsel.model.quotas import parse_quota
from hirsel.model.records import Exit, Progress
from hirsel.scheduling.dispatch.explain import estimated_start
from hirsel.scheduling.state import events
from rigs.core import card, gib, node, pool_of, sent, started, stranger, submitted

HOUR, DAY = 3600.0, 86400.0


def cards(count, nodes=1):
    return pool_of(*(node(f"n{at + 1}", [gib(16)] * count) for at in range(nodes)))


def run(pool, job, **options):
    assert started(pool.handle(submitted(job, **options))) == [job]
    pool.run(job)


def ration(pool, user, **fields):
    return pool.handle(events.QuotaSet(user, parse_quota(user, fields)))


def stopped(pool, orders):
    return sorted(pool.core.state.tickets[order.ticket].job for _, order in sent(orders, Stop))


def holders(pool):
    return sorted(pool.jobs[task.job].user for task in pool.core.state.tickets.values())


@pytest.mark.parametrize("needs", [{"gpu": 1}, {"cpus": 32}])
def test_one_users_ten_thousand_tasks_do_not_hold_up_anothers_one(needs):
    pool = cards(2)
    pool.handle(submitted(1, array="0-9999", priority=99, modest=True, **needs))
    pool.handle(submitted(2, user="bob", modest=True, **needs))

    assert started(pool.finish(1, 0)) == [2]


def test_two_sweeps_share_an_empty_pool_evenly():
    pool = cards(6)
    pool.handle(events.Drained("n1", True))
    for job, user in enumerate(("ada", "bob"), 1):
        pool.handle(submitted(job, user=user, gpu=1, array="0-99"))

    pool.handle(events.Drained("n1", False))

    assert holders(pool) == ["ada"] * 3 + ["bob"] * 3


@pytest.mark.parametrize(("pause", "first"), [(HOUR, "bob"), (10 * DAY, "ada")])
def test_recent_use_counts_and_decays(pause, first):
    pool = cards(1)
    run(pool, 1, gpu=1)
    pool.finish(1, seconds=20 * HOUR)
    pool.wait(pause)
    run(pool, 2, user="bob", gpu=1)
    pool.handle(submitted(3, gpu=1))
    pool.handle(submitted(4, user="bob", gpu=1))

    pool.finish(2, seconds=HOUR)

    assert holders(pool) == [first]


def test_an_administrators_priority_passes_everyone_and_a_users_only_their_own():
    pool = cards(1)
    run(pool, 1, gpu=1)
    for job, options in enumerate(({"user": "bob"}, {}, {"priority": 5, "modest": True}, {"priority": 1}), 2):
        pool.handle(submitted(job, gpu=1, **options))

    order = [1]
    for _ in range(4):
        order += started(pool.finish(order[-1], seconds=1))

    assert order == [1, 5, 2, 4, 3]


def test_a_quota_limits_what_is_held_and_makes_no_hold():
    pool = cards(4)
    ration(pool, "default", gpus=1.5)
    pool.handle(submitted(1, gpu="8GB", array="0-9"))

    assert len(holders(pool)) == 3 and "the quota of ada, which is 1.5 GPUs" in pool.why_waiting(1)
    with pytest.raises(BadRequest, match="more than the quota of ada"):
        pool.handle(submitted(2, gpu=2))
    ration(pool, "bob", offerings={"gpu": 1})
    pool.handle(submitted(3, user="bob", gpu=1, array="0-1"))
    assert "which is 1 of gpu" in pool.why_waiting(3)
    assert started(pool.handle(submitted(4, gpu=1, preemptible=True))) == [4]


def test_a_range_of_ranks_stops_at_the_quota():
    pool = cards(4)
    ration(pool, "ada", gpus=3)

    run(pool, 1, gpu=1, ranks="1:4")

    assert len(pool.cards_of(1)) == 3


def test_a_small_job_passes_only_if_it_cannot_delay_the_large_one():
    pool = cards(2)
    run(pool, 1, gpu=1, time="2h", grace=0)
    pool.handle(submitted(2, gpu=2))
    assert estimated_start(pool.core.state, 2) == pool.now + 2 * HOUR

    for job, limit in ((3, "none"), (4, "2h")):  # the second is too long by its grace time
        assert not started(pool.handle(submitted(job, gpu=1, time=limit)))
        assert pool.why_waiting(job).startswith("the free room is kept for job 2")
    run(pool, 5, gpu=1, time="1h")

    assert not started(pool.finish(5, seconds=HOUR)) and started(pool.finish(1, seconds=HOUR)) == [2]


def order_of_starts(pool, running):
    order = []
    while starts := started(pool.end(running)):
        (running,) = starts
        pool.run(running)
        order.append(running)
    return order


@pytest.mark.parametrize(
    ("limit", "later_by", "order"),
    [
        ("1d", HOUR, [2, 4, 3]),
        ("1d", 2 * DAY, [2, 3, 4]),
        ("none", 6 * DAY, [2, 4, 3]),
        ("none", 8 * DAY, [2, 3, 4]),
        ("90d", 8 * DAY, [2, 3, 4]),
        ("1h", 0, [2, 3, 4]),
    ],
)
def test_a_short_job_goes_before_a_long_one_just_ahead_of_it_unless_that_has_a_hold(limit, later_by, order):
    pool = cards(1)
    run(pool, 1, gpu=1)
    pool.handle(submitted(2, gpu=1, time=limit))
    pool.handle(submitted(3, gpu=1, time=limit))
    pool.now += later_by
    pool.handle(submitted(4, gpu=1, time="1h"))

    assert order_of_starts(pool, 1) == order


def test_a_gang_does_not_pass_older_jobs_by_having_a_hold_behind_them():
    pool = cards(2)
    run(pool, 1, gpu=2)
    for job, count in enumerate((1, 1, 1, 2), 2):
        pool.now += 1
        pool.handle(submitted(job, gpu=count))

    assert started(pool.end(1)) == [2, 3]
    pool.run(2), pool.run(3)
    assert started(pool.end(2)) == [4]


def test_the_hold_goes_where_capacity_is_sure_soonest():
    pool = cards(2, nodes=2)
    run(pool, 1, gpu=1, on="n1")
    run(pool, 2, gpu=1, on="n2", time="1h", grace=0)
    pool.handle(submitted(3, gpu=2))

    run(pool, 4, gpu=1)

    assert pool.nodes_of(4) == ["n1"] and estimated_start(pool.core.state, 3) == pool.now + HOUR


def test_with_no_start_in_sight_one_node_is_kept_which_only_preemptible_jobs_may_use():
    pool = cards(2, nodes=2)
    run(pool, 1, gpu=1, on="n1"), run(pool, 2, gpu=1, on="n2")
    pool.handle(submitted(3, gpu=2))
    run(pool, 4, gpu=1)

    assert estimated_start(pool.core.state, 3) is None and not started(
        pool.handle(submitted(5, gpu=1, time="1m"))
    )
    pool.handle(events.Cancelled(5))
    run(pool, 6, gpu=1, preemptible=True)
    beside = 1 if pool.nodes_of(6) == ["n1"] else 2
    assert stopped(pool, pool.finish(beside)) == [6]
    assert started(pool.end(6, code=143)) == [3]


def test_the_cheapest_jobs_make_way_and_spend_no_retries():
    pool = cards(4)
    for job in (1, 2, 3, 4):
        run(pool, job, gpu=1, preemptible=True, grace="30s")
        pool.wait(HOUR)
    pool.report("n1", Progressed(pool.ticket(1), Progress(step=5)))  # it will save

    orders = pool.handle(submitted(5, user="bob", gpu=1, ranks=2))

    assert stopped(pool, orders) == [1, 4] and {order.halt.grace for _, order in sent(orders, Stop)} == {30}
    assert pool.why_waiting(5) == "waits for job 1 and job 4 to stop and make way"
    assert estimated_start(pool.core.state, 5) == pool.now + 30
    after_the_first = pool.end(1, code=0)
    assert not started(after_the_first) and not stopped(pool, after_the_first)
    assert started(pool.end(4, code=143)) == [5]
    assert [(task.state, task.failures, task.requeues) for task in map(pool.task, (1, 4))] == [
        ("queued", 0, 0)
    ] * 2


def test_a_job_says_whom_it_waits_for_even_if_only_their_cpus_are_in_its_way():
    pool = pool_of(node(cpus=2, cards=[gib(16)]))
    run(pool, 1, cpus=2, preemptible=True)

    pool.handle(submitted(2, gpu=1))

    assert pool.why_waiting(2) == "waits for job 1 to stop and make way"
    assert estimated_start(pool.core.state, 2) == pool.now + 60


def test_one_large_victim_is_chosen_over_several_that_cost_more_together():
    pool = cards(2, nodes=2)
    run(pool, 1, gpu=1, on="n1", preemptible=True), run(pool, 2, gpu=1, on="n1", preemptible=True)
    pool.wait(HOUR)
    run(pool, 3, gpu=2, preemptible=True)
    pool.wait(10 * HOUR)

    assert stopped(pool, pool.handle(submitted(4, user="bob", gpu=2))) == [3]


def test_a_sweep_evicts_for_all_its_tasks_at_once_but_not_past_its_quota():
    pool = cards(4)
    pool.handle(submitted(1, gpu=1, array="0-3", preemptible=True))
    ration(pool, "bob", gpus=3)

    assert stopped(pool, pool.handle(submitted(2, user="bob", gpu=1, array="0-9"))) == [1, 1, 1]


def test_nothing_is_evicted_in_vain_or_for_an_equal():
    pool = cards(2)
    run(pool, 1, gpu=1), run(pool, 2, gpu=1, preemptible=True)

    assert not stopped(pool, pool.handle(submitted(3, user="bob", gpu=2)))
    assert not stopped(pool, pool.handle(submitted(4, user="eve", gpu=1, preemptible=True)))


def test_work_within_its_quota_evicts_work_beyond():
    pool = cards(2)
    ration(pool, "ada", gpus=1)
    run(pool, 1, gpu=1, preemptible=True, priority=9), run(pool, 2, gpu=1, preemptible=True, priority=9)

    assert stopped(pool, pool.handle(submitted(3, user="bob", gpu=1, preemptible=True))) == [2]


@pytest.mark.parametrize("seed", range(40))
def test_evictions_come_to_rest_and_quotas_hold(seed):
    dice, pool = random.Random(seed), cards(2, nodes=2)
    quotas = {user: dice.choice([1, 1.5, 2, 4]) for user in ("ada", "bob", "eve")}
    for user, gpus in quotas.items():
        ration(pool, user, gpus=gpus)
    for job in range(1, 16):
        options = {"gpu": dice.choice([1, 0.5, "5GB", "12GB"]), "priority": dice.randrange(3)}
        options |= {"preemptible": dice.random() < 0.8, "time": dice.choice(["none", "1h", "5h"])}
        pool.handle(submitted(job, user=dice.choice(list(quotas)), modest=dice.random() < 0.5, **options))
        settle(pool)
        assert all(
            user.non_preemptible.millicards <= quotas[name] * 1000
            for name, user in pool.core.state.users.items()
        )


@pytest.mark.parametrize("seed", range(20))
def test_no_job_starts_later_than_its_estimate(seed):
    dice, pool, ends, promised = random.Random(seed), cards(4, nodes=2), {}, {}

    def note(orders):
        for job in started(orders):
            assert pool.now <= promised.get(job, pool.now)
            pool.run(job)
            ends[job] = pool.now + pool.jobs[job].spec.time_limit * dice.random()
        if first := pool.core.state.plan.head_job:
            promised.setdefault(first, estimated_start(pool.core.state, first))

    for job in range(1, 41):
        note(
            pool.handle(
                submitted(job, gpu=dice.choice([0.5, 1, 1, 2, 4]), time=dice.randrange(60, 9000), grace=0)
            )
        )
    while ends:
        job = min(ends, key=ends.get)
        pool.now = ends.pop(job)
        note(pool.end(job))
    assert len(promised) > 5 and not pool.core.state.jobs


def test_usage_tells_leased_idle_and_outside_hours_apart():
    pool = cards(2)
    run(pool, 1, gpu=0.5)
    (uuid,) = pool.cards_of(1)
    for seconds, utilization in ((10, 90), (20, 0)):
        pool.now += seconds
        pool.read(uuid, pool.process(1, gib(1)), stranger(gib(4)), utilization=utilization)

    pool.core.handle(events.Tallied(), pool.now)

    tallies = {user: (x.leased, x.idle, x.outside) for _, user, x in pool.core.take_changes().usage}
    assert tallies == {"ada": (15, 10, 0), "bob": (0, 0, 7.5)}


def test_a_users_own_word_counts_only_for_their_own_jobs():
    pool = cards(1)
    run(pool, 1, gpu=1)

    for by, rank in (("bob", 0), ("ada", -5)):
        pool.report("n1", Ended(pool.ticket(1), rank, Exit(at=pool.now, code=0), by=by))

    assert pool.task(1).state == "running"


def settle(pool):
    """Victims end, until there are none."""
    for _ in range(10):
        if not (halted := [task for task in pool.core.state.tickets.values() if task.attempt.halt]):
            return
        pool.end(halted[0].job, halted[0].index, code=143)
    pytest.fail("jobs are evicted again and again")


def test_the_job_that_evicted_gets_the_capacity_however_the_order_has_changed():
    pool = cards(2)
    ration(pool, "ada", gpus=2)
    run(pool, 1, user="bob", gpu=1)
    pool.handle(submitted(2, gpu=2, preemptible=True, priority=1))
    pool.handle(submitted(3, gpu=1, preemptible=True))
    pool.handle(submitted(4, user="bob", gpu=1))

    settle(pool)

    assert pool.task(4).under_way


def test_cpus_that_are_not_kept_for_a_waiting_job_are_not_evicted_for_it():
    pool = pool_of(node(cards=[gib(16)], cpus=8))
    run(pool, 1, gpu=1, cpus=2)
    pool.handle(submitted(2, gpu=1, cpus=2, priority=5))
    pool.handle(submitted(3, cpus=2, array="0-2", preemptible=True))

    assert stopped(pool, pool.handle(submitted(4, cpus=4))) == [3, 3]
    settle(pool)
    assert pool.task(4).under_way


def test_an_update_keeps_nothing_that_was_only_lent():
    pool = cards(4)
    ration(pool, "eve", gpus=1)
    run(pool, 1, gpu=1, time="1h"), run(pool, 2, user="eve", gpu=1, time="1h")
    run(pool, 3, user="eve", gpu=1, preemptible=True)
    pool.handle(submitted(4, gpu=4))
    run(pool, 5, gpu=1, time="10m")

    for job, options, words in (
        (3, {"preemptible": False}, "pass the quota"),
        (5, {"time": "7d"}, "delay job 4"),
    ):
        record = pool.core.state.jobs[job].job
        with pytest.raises(Conflict, match=words):
            pool.handle(events.Updated(record, update_spec(record.spec, options), by_admin=False))


def test_tasks_that_are_still_starting_do_not_push_a_reservation_back():
    pool = cards(2)
    pool.handle(submitted(1, gpu=1, time="1h", array="0-99"))
    pool.handle(submitted(2, gpu=2, priority=5))

    assert not started(pool.finish(1, 0)) and started(pool.finish(1, 1)) == [2]


def test_a_users_own_sweep_does_not_starve_their_urgent_job_of_quota():
    pool = cards(8)
    ration(pool, "ada", gpus=2)
    pool.handle(submitted(1, gpu=1, array="0-99"))
    pool.handle(submitted(2, gpu=2, priority=9))

    assert not started(pool.finish(1, 0)) and started(pool.finish(1, 1)) == [2]


def test_a_size_goes_to_a_card_on_which_it_is_within_the_quota():
    pool = pool_of(node(cards=[gib(16), card(gib(80), "A100")]))
    ration(pool, "ada", gpus=0.5)

    run(pool, 1, gpu="12GB")

    assert pool.cards_of(1) == ["n1/1"]
    with pytest.raises(BadRequest, match="more than the quota"):
        pool.handle(submitted(2, gpu="50GB"))
