"""Nodes that are lost, come back, restart, drain and leave; and a controller that restarts."""

import pytest
from msgspec.structs import replace

from hirsel.model.errors import BadRequest, Conflict
from hirsel.model.gpus.cards import Survey
from hirsel.model.limits import MAX_REQUEUES
from hirsel.model.messages import Ended, Go, Reading, Ready, Retime, Started, Stop
from hirsel.model.records import Exit
from hirsel.scheduling.dispatch.explain import attempt_status
from hirsel.scheduling.lifecycle.nodes import margin
from hirsel.scheduling.state import events
from rigs.core import FREEZE_AFTER, node, pool_of, sent, started, submitted

PATIENCE = FREEZE_AFTER + margin(FREEZE_AFTER)


def running_on_a(local=False, **options):
    pool = pool_of(node("a", cpus=1, local=local), node("b", cpus=1))
    pool.handle(submitted(1, **options))
    pool.run(1)
    assert pool.nodes_of(1)[0] == "a"
    return pool


def lost_on_a(**options):
    pool = running_on_a(**options)
    pool.handle(events.Left("a"))
    return pool


def still_running(pool):
    """What the keeper of `a` says of job 1's present attempt."""
    return {"tickets": [pool.ticket(1)], "reports": [Started(pool.ticket(1), 0, 100, pool.now)]}


def test_a_lost_nodes_job_is_requeued_after_the_time_and_a_margin_with_no_retry_spent():
    pool = lost_on_a(retries=1)
    assert attempt_status(pool.core.state, pool.task(1)) == "node a is lost"

    assert pool.wait(FREEZE_AFTER + 1) == []
    assert started(pool.wait(margin(FREEZE_AFTER))) == [1]
    assert (pool.nodes_of(1), pool.task(1).attempts[0].reason) == (["b"], "node a was lost")
    assert started(pool.finish(1, code=1)) == [1]


def test_a_node_declared_dead_gives_up_its_jobs_at_once():
    pool = lost_on_a()

    assert started(pool.handle(events.DeclaredDead("a"))) == [1]


def test_a_node_that_answers_cannot_be_declared_dead():
    with pytest.raises(Conflict, match="node a is answering"):
        running_on_a().handle(events.DeclaredDead("a"))


def pause(pool):
    pool.now += 3600
    assert pool.handle(events.Ticked(None)) == []


def restart(pool):
    pool.restart()
    pool.rejoin("b")


def flicker(pool):
    pool.rejoin("a", **still_running(pool))
    pool.handle(events.Left("a"))


@pytest.mark.parametrize("interruption", [pause, restart, flicker])
def test_the_wait_starts_again(interruption):
    pool = lost_on_a()
    pool.wait(PATIENCE - 1)

    interruption(pool)

    assert pool.wait(PATIENCE - 1) == []
    assert started(pool.wait(2)) == [1]


def test_a_shorter_time_does_not_apply_to_ranks_that_may_not_have_heard_of_it():
    pool = lost_on_a()
    pool.rejoin("a", freeze_after=10, **still_running(pool))
    pool.handle(events.Left("a"))

    assert pool.wait(FREEZE_AFTER) == []


def test_the_controllers_own_node_is_never_written_off():
    pool = lost_on_a(local=True)

    assert pool.wait(10 * PATIENCE) == []
    assert pool.task(1).state == "running"


def test_no_requeue_waits_for_its_node_and_may_still_succeed():
    pool = lost_on_a(no_requeue=True)

    assert pool.wait(10 * PATIENCE) == []
    assert "use `hirsel node dead a`" in attempt_status(pool.core.state, pool.task(1))
    assert sent(pool.rejoin("a", **still_running(pool)), Stop) == []
    pool.end(1)
    assert pool.jobs[1].outcome == "succeeded"


def test_no_requeue_fails_when_its_node_is_dead():
    pool = lost_on_a(no_requeue=True, retries=3)

    assert pool.handle(events.DeclaredDead("a")) == []
    assert pool.ending(1) == ("failed", "node a was declared dead; it has --no-requeue")


def test_a_stale_attempt_is_killed_and_nothing_starts_beside_it():
    pool = lost_on_a()
    stale, hello = pool.ticket(1), still_running(pool)
    pool.wait(PATIENCE + 1)
    pool.handle(submitted(2))

    [(name, stop)] = pool.rejoin("a", **hello)

    assert (name, stop.ticket, stop.halt.grace) == ("a", stale, 0)
    assert "node a is ending ranks that were requeued" in pool.why_waiting(2)
    assert started(pool.report("a", Ended(stale, 0, Exit(at=pool.now, code=0)))) == [2]
    assert pool.task(1).under_way


def test_an_exit_while_the_controller_was_down_keeps_its_true_status():
    pool = running_on_a()
    pool.restart()
    pool.rejoin("a", reports=[Ended(pool.ticket(1), 0, Exit(at=pool.now, code=7))])

    assert pool.ending(1) == ("failed", "exited with status 7")


def test_a_running_job_is_adopted_with_its_lease():
    pool = running_on_a()
    pool.handle(submitted(2, on="a"))
    pool.restart()

    assert started(pool.rejoin("a", **still_running(pool))) == []
    assert started(pool.end(1)) == [2]


def test_an_order_that_never_arrived_is_given_again_at_no_cost():
    pool = pool_of(node("a"))
    pool.handle(submitted(1, no_requeue=True))
    pool.restart()

    assert started(pool.rejoin("a")) == [1]
    assert pool.task(1).attempt.number == 1


def test_only_the_node_that_missed_a_gangs_order_gets_it_again():
    pool = pool_of(node("a"), node("b"))
    orders = pool.handle(submitted(1, nodes=2))
    pool.restart()

    assert started(pool.rejoin("a", tickets=[pool.ticket(1)])) == []
    assert pool.rejoin("b") == orders[1:]


def test_a_gang_hears_again_the_release_that_it_missed():
    pool = pool_of(node("a"), node("b"))
    pool.handle(submitted(1, nodes=2))
    ticket = pool.ticket(1)
    pool.report("a", Ready(ticket, 1111))
    pool.report("b", Ready(ticket, 2222))
    pool.restart()

    orders = pool.rejoin("b", tickets=[ticket], reports=[Ready(ticket, 2222)])

    assert sent(orders, Go) == [("b", Go(ticket, "a.test", 1111, "b.test"))]


def test_what_users_did_while_a_node_was_away_reaches_it_on_its_return():
    pool = lost_on_a()
    assert pool.update(1, time="1h") == []
    assert pool.rejoin("a", **still_running(pool)) == [("a", Retime(pool.ticket(1), 3600, 60))]

    pool.handle(events.Left("a"))
    assert pool.handle(events.Cancelled(1)) == []
    assert [stop.halt.cause for _, stop in pool.rejoin("a", **still_running(pool))] == ["cancel"]


def test_a_job_cancelled_on_a_lost_node_is_not_requeued():
    pool = lost_on_a()
    pool.handle(events.Cancelled(1))

    assert pool.wait(PATIENCE + 1) == []
    assert pool.jobs[1].outcome == "cancelled"


def test_a_job_that_keeps_taking_its_node_down_is_given_up():
    pool = pool_of(node("a"))
    pool.handle(submitted(1))
    for boot in range(MAX_REQUEUES):
        assert started(pool.rejoin("a", keeper=f"boot {boot}")) == [1]

    assert pool.rejoin("a", keeper="last boot") == []
    assert pool.ending(1) == (
        "failed",
        "node a restarted, or its keeper did; it had already been requeued 100 times",
    )


def test_a_gang_is_requeued_only_once_its_other_ranks_are_gone():
    pool = lost_on_a(ranks=2)
    pool.handle(events.Joined(node("c")))

    orders = pool.handle(events.DeclaredDead("a"))

    assert [(name, type(order)) for name, order in orders] == [("b", Stop)]
    assert started(pool.end(1, code=143)) == [1]


@pytest.mark.parametrize("back", [False, True])
def test_a_rank_that_fails_for_want_of_its_lost_peer_spends_no_retry(back):
    pool = lost_on_a(ranks=2)
    pool.wait(60)
    pool.end(1, rank=1, code=1)
    if back:
        pool.rejoin("a", reports=[Ended(pool.ticket(1), 0, Exit(at=pool.now, code=1))])
    else:
        pool.wait(PATIENCE)

    task = pool.task(1)
    assert (task.state, task.failures, task.attempts[0].reason) == ("queued", 0, "node a was lost")


def test_a_draining_node_finishes_its_jobs_and_takes_no_more():
    pool = running_on_a()
    pool.handle(submitted(2, on="a"))

    assert pool.handle(events.Drained("a", True)) == []
    assert started(pool.end(1)) == []
    pool.restart()
    assert pool.rejoin("a") == []
    assert started(pool.handle(events.Drained("a", False))) == [2]


def test_each_node_does_not_wait_for_a_node_that_said_goodbye():
    pool = pool_of(node("a"), node("b"))
    pool.report("b", Reading(Survey(), leaving=True))
    pool.handle(events.Left("b"))
    pool.handle(submitted(1, each_node=True))

    assert pool.nodes_of(1) == ["a"]


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (running_on_a, r"ranks of 1 job \(1\); use `hirsel node drain a` and wait"),
        (lost_on_a, "use `hirsel node dead a` first"),
        (lambda: pool_of(node("a", local=True)), "the controller runs on a"),
    ],
)
def test_a_node_that_is_needed_cannot_be_removed(make, advice):
    with pytest.raises(Conflict, match=advice):
        make().handle(events.Removed("a"))


def test_a_name_is_taken_until_its_node_is_removed():
    pool = pool_of(node("a"), node("b"))
    namesake = node("a")
    namesake.info = replace(namesake.info, id="another")
    with pytest.raises(Conflict, match="the name a is taken"):
        pool.handle(events.Joined(namesake))

    pool.handle(events.Removed("a"))
    with pytest.raises(BadRequest, match="matches no node"):
        pool.handle(submitted(1, on="a"))

    pool.handle(events.Joined(namesake))
    pool.handle(submitted(1, on="a"))
    assert pool.nodes_of(1) == ["another"]
