"""One bad node does not eat a sweep, and a job stays off the nodes that it excludes."""

import random
from collections import Counter

import pytest

from hirsel.model.errors import BadRequest
from hirsel.model.gpus.cards import Survey
from hirsel.model.messages import Reading, Start
from hirsel.scheduling.lifecycle.avoidance import FIRST_WAIT, LONGEST
from hirsel.scheduling.lifecycle.job_warnings import array_warnings
from hirsel.scheduling.state import events
from rigs.core import gib, node, pool_of, sent, started, submitted

MISSING = "cannot enter the folder /work"


def nodes(names, cpus=1, **fields):
    return pool_of(*(node(name, cpus=cpus, **fields) for name in names))


def refuse(pool, job, index=0, **fields):
    return pool.end(job, index, code=126, problem=MISSING, **fields)


def play(pool, fate, seed=0):
    """Run the queue dry, and count the tries on each node. What goes wrong does so before any success."""
    dice, tries = random.Random(seed), Counter()
    for _ in range(2000):
        if not pool.core.state.jobs:
            return tries
        live = [(task.job, task.index) for task in pool.core.state.tickets.values()]
        fates = {key: fate(key, pool.nodes_of(*key)[0]) for key in live}
        if not live:
            pool.wait(5)
            continue
        key = dice.choice([key for key in live if fates[key] != "works"] or live)
        tries[pool.nodes_of(*key)[0]] += 1
        if fates[key] == "refused":
            refuse(pool, *key)
        else:
            pool.finish(*key, code=int(fates[key] == "crashes"), seconds=0.5)
            pool.wait(0)
    pytest.fail("the queue never ran dry")


@pytest.mark.parametrize("options", [{}, {"no_requeue": True}, {"gpu": 1}])
def test_a_sweep_goes_round_a_node_that_cannot_start_it(options):
    pool = nodes("ab", 2, cards=[gib(16)] * 2)
    pool.handle(submitted(1, array="0-29", **options))

    tries = play(pool, lambda key, name: "refused" if name == "b" else "works")

    assert tries == {"a": 30, "b": 2} and pool.jobs[1].succeeded == 30
    assert all(len(task.attempts) == 1 and not task.failures for task in pool.tasks.values())
    warning = f"it could not start on b: {MISSING}; so it avoided that node"
    assert array_warnings(pool.core.state, pool.jobs[1]) == [warning]


@pytest.mark.parametrize("seed", range(8))
def test_a_task_fails_if_and_only_if_no_node_can_start_it(seed):
    dice, pool = random.Random(seed), nodes("abc", 2)
    pool.handle(submitted(1, array="0-11"))
    able = {index: set(dice.sample("abc", dice.randrange(4))) for index in range(12)}

    play(pool, lambda key, name: "works" if name in able[key[1]] else "refused", seed)

    assert {index: pool.task(1, index).state == "succeeded" for index in able} == {
        index: bool(names) for index, names in able.items()
    }


def test_a_job_that_no_node_can_start_names_them_all_and_is_retried_afresh():
    pool = nodes("abcd")
    pool.handle(events.Drained("d", True))
    pool.handle(submitted(1, retries=3))

    assert play(pool, lambda key, name: "refused") == {"a": 1, "b": 1, "c": 1}
    assert pool.ending(1) == ("failed", f"could not start on c: {MISSING}; nor on a, b: {MISSING}")
    pool.retry(1)
    assert play(pool, lambda key, name: "works" if name == "b" else "refused") == {"a": 1, "b": 1}


def waiting_for_a():
    pool = nodes("ab")
    pool.now = 0.0  # which is the time that a restarted core has before its first event
    pool.handle(submitted(1, on="a"))
    pool.handle(submitted(2))
    assert started(refuse(pool, 2)) == []
    assert pool.why_waiting(2).endswith("for now it avoids b, where it failed")
    return pool


def test_an_avoided_node_serves_other_jobs_and_is_tried_again_later_also_after_a_restart():
    pool = waiting_for_a()
    assert started(pool.handle(submitted(3))) == [3]
    pool.finish(3, seconds=0)
    pool.restart()
    assert started(pool.rejoin("b")) == []
    assert started(pool.wait(LONGEST - 1)) == []
    assert started(pool.wait(2)) == [2]


def test_an_update_ends_the_avoidance():
    assert started(waiting_for_a().update(2, on="b")) == [2]


def test_a_gang_is_placed_again_without_the_node_that_refused_a_rank():
    pool = nodes("abc")
    pool.handle(submitted(1, ranks=2, no_requeue=True))
    refuse(pool, 1, rank=1)
    pool.end(1, code=None)

    assert pool.nodes_of(1) == ["a", "c"] and pool.task(1).attempt.number == 1


@pytest.mark.parametrize(("no_requeue", "state"), [(False, "queued"), (True, "failed")])
def test_a_gang_of_which_a_rank_has_run_is_requeued_only_if_it_may_be(no_requeue, state):
    pool = nodes("abc")
    pool.handle(submitted(1, ranks=2, no_requeue=no_requeue))
    pool.run(1)
    refuse(pool, 1, rank=1)
    pool.end(1, code=143)

    assert (pool.task(1).state, pool.task(1).failures, pool.task(1).requeues) == (state, 0, 0)


def test_each_node_never_passes_over_a_node():
    pool = nodes("ab")
    pool.handle(submitted(1, each_node=True))
    refuse(pool, 1, rank=1)
    pool.end(1, code=None)

    assert pool.ending(1) == ("failed", f"rank 1 could not start on b: {MISSING}")


@pytest.mark.parametrize("seconds", [1, 3600])
def test_a_retry_goes_to_another_node_that_has_room(seconds):
    pool = nodes("ab")
    pool.handle(submitted(1, retries=1))

    assert [name for name, _ in sent(pool.finish(1, code=1, seconds=seconds), Start)] == ["b"]


def test_a_retry_waits_for_a_busy_node_only_briefly_and_only_after_a_quick_failure():
    pool = nodes("ab")
    pool.handle(submitted(1, on="a"))
    pool.handle(submitted(2, retries=2))

    assert started(pool.finish(2, code=1, seconds=3600)) == [2]
    assert started(pool.finish(2, code=1, seconds=1)) == []
    assert started(pool.wait(FIRST_WAIT)) == [2]


@pytest.mark.parametrize(("names", "options"), [("a", {}), ("ab", {"on": "a"}), ("ab", {"exclude": "b"})])
def test_a_retry_that_has_only_one_node_does_not_wait(names, options):
    pool = nodes(names)
    pool.handle(submitted(1, retries=1, **options))

    assert started(pool.finish(1, code=1, seconds=0.1)) == [1]


def test_a_retry_does_not_give_up_its_gpu_for_another_node():
    pool = pool_of(node("a", [gib(16)]), node("b"))
    pool.handle(submitted(1, device_policy="cuda-preferred", retries=1))
    pool.finish(1, code=1)

    assert pool.cards_of(1) == ["a/0"]


def test_one_retry_saves_a_sweep_from_a_node_where_every_task_crashes():
    pool = nodes("ab", 2)
    pool.handle(submitted(1, array="0-59", retries=1))

    play(pool, lambda key, name: "crashes" if name == "b" else "works")

    assert pool.jobs[1].succeeded == 60


@pytest.mark.parametrize("gpu", [0, 1])
def test_exclude_takes_names_and_labels(gpu):
    racks = {"a": "1", "b": "2", "c": "2", "d": "3"}
    pool = pool_of(*(node(name, [gib(16)], cpus=1, labels={"rack": rack}) for name, rack in racks.items()))

    orders = pool.handle(submitted(1, exclude="a,rack=2", array="0-3", gpu=gpu))
    assert [name for name, _ in sent(orders, Start)] == ["d"]
    assert [name for name, _ in sent(pool.update(1, exclude=["b", "c"]), Start)] == ["a"]
    assert len(sent(pool.update(1, exclude=""), Start)) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": "gpu3"}, "--exclude 'gpu3' matches no node"),
        ({"exclude": "gpu1,gpu2"}, "--exclude gpu1,gpu2 leaves no node"),
        ({"exclude": "gpu1", "on": "gpu1"}, "--on gpu1 --exclude gpu1 leaves no node"),
        ({"exclude": "gpu1", "cpus": 1, "ranks": 2}, "without the nodes of --exclude"),
    ],
)
def test_an_exclusion_that_cannot_be_meant_is_refused(options, message):
    with pytest.raises(BadRequest, match=message):
        nodes(["gpu1", "gpu2"]).handle(submitted(1, **options))


def test_a_node_that_said_goodbye_is_stopped_until_it_is_back_also_across_a_restart():
    pool = nodes("ab")
    pool.report("b", Reading(Survey(()), leaving=True))
    pool.handle(events.Left("b"))
    pool.handle(submitted(1, on="b"))
    pool.restart()

    assert [each.state for each in pool.core.state.members()] == ["lost", "stopped"]
    assert pool.why_waiting(1) == "node b is stopped"
    pool.rejoin("b")
    pool.handle(events.Left("b"))
    assert pool.core.state.nodes["b"].state == "lost"


def test_a_job_fails_at_once_if_the_only_node_of_its_reservation_refuses_it():
    pool = nodes("ab", cards=[gib(16)])
    pool.reserve(1, 0, 3600)
    pool.handle(submitted(1, gpu=1, reservation="R1"))
    refuse(pool, 1)

    assert pool.task(1).state == "failed"
