"""A restored store meets nodes that went on without it."""

import pytest
from msgspec.structs import replace

from hirsel.model.messages import Ended, Go, Ordered, Ready, Started, Stop
from hirsel.model.records import Exit, Placement
from hirsel.scheduling.resources.unknown_attempts import UnknownAttempt
from hirsel.scheduling.state import events
from rigs.core import FREEZE_AFTER, node, pool_of, sent, started, submitted

LOST = 1000
"""The tickets from here on were given after the backup."""


def restored(pool):
    for job in pool.jobs.values():
        job.restored = job.ended_at is None
    pool.last_ticket = 2 * LOST
    pool.restart()
    return pool


def queued(*names, **options):
    """A restored pool whose job 1 had yet to start."""
    pool = pool_of(*(node(name, cpus=1) for name in names))
    pool.handle(events.Paused("for now"))
    pool.handle(submitted(1, **options))
    return restored(pool)


def rejoin(pool, name, ticket=LOST, number=1, rank=0, ranks=1, code=None, known=True, batch=False):
    """The node is back with one rank, which runs unless it has a `code`."""
    order = Ordered(
        1, "job", ticket, [(ticket, 0, number)], {rank: Placement(name, 1000)}, ranks, batch=batch
    )
    reports = [Started(ticket, rank, 100, pool.now)]
    reports += [] if code is None else [Ended(ticket, rank, Exit(at=pool.now, code=code))]
    hello = pool.hellos[name]
    hello.tickets, hello.reports = ([ticket], reports) if code is None else ([], [])
    unknown = [UnknownAttempt(ticket, order, 0, number, known)] * (ticket >= LOST)
    return pool.handle(events.Joined(hello, FREEZE_AFTER, unknown, reports))


@pytest.mark.parametrize(("code", "state"), [(None, "running"), (0, "succeeded"), (3, "failed")])
def test_a_job_that_was_queued_is_taken_as_its_node_reports_it(code, state):
    pool = queued("a")

    orders = rejoin(pool, "a", code=code) + pool.handle(events.RestoredResumed())

    assert pool.task(1).state == state and not sent(orders, Stop) and not started(orders)


def test_a_job_that_no_node_knows_waits_for_an_administrator_and_new_ones_do_not():
    pool = queued("a", "b")

    assert not started(pool.rejoin("a") + pool.rejoin("b"))
    assert started(pool.handle(submitted(2))) == [2]
    assert started(pool.handle(events.RestoredResumed())) == [1]


@pytest.mark.parametrize("first_code", [None, 0])
def test_a_gang_is_adopted_once_its_last_node_is_back_and_holds_its_places_until_then(first_code):
    pool = queued("a", "b", ranks=2)

    orders = rejoin(pool, "b", rank=1, ranks=2, code=first_code)
    assert pool.core.state.nodes["b"].held()[0] == (1000 if first_code is None else 0)
    orders += rejoin(pool, "a", rank=0, ranks=2)

    assert pool.nodes_of(1) == ["a", "b"] and pool.task(1).state == "running" and not sent(orders, Stop)
    pool.end(1)
    assert pool.task(1).state == "succeeded"


@pytest.mark.parametrize(("names", "code"), [("ab", None), ("ab", 0), ("ba", 3)])
def test_the_idle_ranks_of_an_unknown_batch_job_are_stopped_when_its_script_has_ended(names, code):
    pool, orders = restored(pool_of(node("a"), node("b"))), []
    for name in names:
        rank = "ab".index(name)
        orders += rejoin(pool, name, rank=rank, ranks=2, code=None if rank else code, known=False, batch=True)
    if code is None:
        assert not sent(orders, Stop)
        orders = pool.report("a", Ended(LOST, 0, Exit(at=pool.now, code=0)))

    assert [(name, order.ticket) for name, order in sent(orders, Stop)] == [("b", LOST)]


@pytest.mark.parametrize("names", ["ab", "ba"])
@pytest.mark.parametrize("other_ran", [False, True])
def test_a_gang_that_a_node_lost_before_its_start_does_not_run_beside_its_next_attempt(names, other_ran):
    pool = queued("a", "b", ranks=2)

    def only_ordered(name, rank):
        order = Ordered(1, "job", LOST, [(LOST, 0, 1)], {rank: Placement(name, 1000)}, 2)
        return pool.handle(
            events.Joined(pool.hellos[name], FREEZE_AFTER, [UnknownAttempt(LOST, order, 0, 1, True)])
        )

    returns = {
        "a": lambda: rejoin(pool, "a", ranks=2) if other_ran else only_ordered("a", 0),
        "b": lambda: only_ordered("b", 1),
    }
    orders = [order for name in names for order in returns[name]()]

    assert {name for name, _ in sent(orders, Stop)} == ({"a"} if other_ran else set())
    assert bool(started(pool.handle(events.RestoredResumed()))) != other_ran
    if other_ran:
        halt = sent(orders, Stop)[0][1].halt
        assert started(pool.report("a", Ended(LOST, 0, Exit(at=pool.now, halt=halt))))
    assert pool.task(1).attempt.number == 1 + other_ran


def test_the_part_of_a_gang_that_never_started_is_withdrawn():
    pool = queued("a", "b", ranks=2)
    hello = pool.hellos["a"]
    hello.tickets, hello.reports = [LOST], [Ready(LOST, 29500)]

    orders = pool.handle(events.Joined(hello, FREEZE_AFTER, [UnknownAttempt(LOST)]))

    assert [order.ticket for _, order in sent(orders, Stop)] == [LOST]


def rejoin_unreleased(pool, name, ticket):
    """The node is back with one of two ranks, which waits for its `Go`."""
    order = Ordered(1, "job", ticket, [(ticket, 0, 1)], {"ab".index(name): Placement(name, 1000)}, 2)
    hello = replace(pool.hellos[name], tickets=[ticket], reports=[Ready(ticket, 29500)])
    unknown = [UnknownAttempt(ticket, order, 0, 1, True)] * (ticket >= LOST)
    return pool.handle(events.Joined(hello, FREEZE_AFTER, unknown))


def obey_stop(pool, name, ticket, orders):
    halt = next(order.halt for to, order in sent(orders, Stop) if to == name)
    return pool.report(name, Ended(ticket, "ab".index(name), Exit(at=pool.now, halt=halt)))


@pytest.mark.parametrize("names", ["ab", "ba"])
@pytest.mark.parametrize("running", ["a", "b"])
@pytest.mark.parametrize("in_backup", [False, True])
def test_a_gang_that_was_half_started_is_stopped_before_it_runs_again(names, running, in_backup):
    if in_backup:
        pool = pool_of(node("a", cpus=1), node("b", cpus=1))
        pool.handle(submitted(1, ranks=2))
        ticket = restored(pool).ticket(1)
    else:
        pool, ticket = queued("a", "b", ranks=2), LOST
    orders = []
    for name in names:
        if name == running:
            orders += rejoin(pool, name, ticket, rank="ab".index(name), ranks=2)
        else:
            orders += rejoin_unreleased(pool, name, ticket)

    assert {name for name, _ in sent(orders, Stop)} == {"a", "b"}
    assert {name for name, _ in sent(orders, Go)} <= {running}
    assert not started(pool.handle(events.RestoredResumed()))
    assert not started(obey_stop(pool, "b" if running == "a" else "a", ticket, orders))
    assert started(obey_stop(pool, running, ticket, orders)) == [1]
    assert pool.task(1).attempt.number == 2


def test_a_gang_that_no_node_had_started_loses_no_attempt():
    pool = queued("a", "b", ranks=2)

    for name in "ab":
        obey_stop(pool, name, LOST, rejoin_unreleased(pool, name, LOST))

    assert started(pool.handle(events.RestoredResumed())) == [1] and pool.task(1).attempt.number == 1


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_an_attempt_that_was_superseded_after_the_backup_is_killed_whichever_node_is_first(names):
    pool = pool_of(node("a", cpus=1))
    pool.handle(submitted(1))
    pool.run(1)
    pool.handle(events.Joined(node("b", cpus=1), FREEZE_AFTER))
    first = restored(pool).ticket(1)

    returns = {"a": lambda: rejoin(pool, "a", first), "b": lambda: rejoin(pool, "b", number=3)}
    orders = [order for name in names for order in returns[name]()]

    assert [(name, order.ticket) for name, order in sent(orders, Stop)] == [("a", first)]
    assert (pool.task(1).attempt.number, pool.task(1).state, pool.nodes_of(1)) == (3, "running", ["b"])


def test_a_restored_job_is_not_written_off_while_its_node_looks_for_the_controller():
    pool = pool_of(node("a"))
    pool.handle(submitted(1))
    pool.run(1)
    restored(pool).wait(10 * FREEZE_AFTER)

    assert not sent(rejoin(pool, "a", pool.ticket(1)), Stop) and pool.task(1).state == "running"


@pytest.mark.parametrize("described", [True, False])
def test_an_unknown_rank_holds_its_place_until_it_ends(described):
    pool = restored(pool_of(node("a", cpus=1)))
    if described:
        orders = rejoin(pool, "a", known=False)
    else:
        hello = pool.hellos["a"]
        hello.tickets, hello.reports = [LOST], [Started(LOST, 0, 100, pool.now)]
        orders = pool.handle(events.Joined(hello, FREEZE_AFTER, [UnknownAttempt(LOST)]))

    assert not sent(orders, Stop) and not started(pool.handle(submitted(2)))
    assert started(pool.report("a", Ended(LOST, 0, Exit(at=pool.now, code=0)))) == [2]
