"""Jobs of several ranks: where they go, how they start together, and how they fail."""

import pytest

from hirsel.model.messages import Go, Ready, Start, Stop
from hirsel.model.records import StopRequest
from hirsel.scheduling.state import events
from rigs.core import card, gib, node, pool_of, sent, started, submitted


def gpu_nodes(**counts):
    return pool_of(*(node(name, cards=[gib(16)] * count) for name, count in counts.items()))


def test_a_gang_takes_all_of_its_places_or_none():
    pool = gpu_nodes(a=2, b=2)
    pool.handle(submitted(1, gpu=1))

    assert pool.handle(submitted(2, gpu=1, ranks=4)) == []
    assert pool.why_waiting(2) == "needs 4 ranks, each with 1 whole card and 1 CPU; there is room for 3"
    starts = [start for _, start in sent(pool.finish(1), Start)]
    assert [(list(s.places), s.node_rank, s.node_count, s.world_size) for s in starts] == [
        ([0, 1], 0, 2, 4),
        ([2, 3], 1, 2, 4),
    ]


def test_ranks_are_released_only_when_every_node_is_ready():
    pool = gpu_nodes(a=1, b=1)
    pool.handle(submitted(1, gpu=1, ranks=2))
    ticket = pool.ticket(1)

    assert pool.report("b", Ready(ticket, 2222)) == []
    assert pool.report("a", Ready(ticket, 1111)) == [
        ("a", Go(ticket, "a.test", 1111, "a.test")),
        ("b", Go(ticket, "a.test", 1111, "b.test")),
    ]
    assert pool.report("a", Ready(ticket, 1111)) == []


@pytest.mark.parametrize(("nodes", "address"), [(1, "127.0.0.1"), (2, "controller.test")])
def test_ranks_meet_at_an_address_that_all_can_reach(nodes, address):
    pool = pool_of(node("head", local=True), node("b"))
    pool.handle(submitted(1, ranks=2, nodes=nodes))

    orders = pool.report("head", Ready(pool.ticket(1), 1111)) + pool.report("b", Ready(pool.ticket(1), 2222))

    assert [go.master_address for _, go in orders] == [address] * nodes


def test_no_rank_starts_if_one_node_lacks_the_program():
    pool = gpu_nodes(a=1, b=1)
    pool.handle(submitted(1, gpu=1, ranks=2))

    assert [name for name, _ in sent(pool.end(1, rank=1, code=127, problem="no such program"), Stop)] == ["a"]
    assert pool.report("a", Ready(pool.ticket(1), 1111)) == []
    pool.end(1, code=None)
    assert pool.ending(1) == ("failed", "rank 1 could not start on b: no such program")


def test_a_gang_that_loses_a_node_before_its_release_is_placed_again_at_no_cost():
    pool = gpu_nodes(a=1, b=1, c=1)
    pool.handle(submitted(1, gpu=1, ranks=2, no_requeue=True))
    pool.handle(events.Left("b"))

    assert started(pool.end(1, code=None)) == [1]
    assert (pool.nodes_of(1), pool.task(1).attempt.number) == (["a", "c"], 1)


def test_two_gangs_never_hold_half_each():
    pool = gpu_nodes(a=2, b=2)
    pool.handle(submitted(1, gpu=1, array="0-3"))
    pool.handle(submitted(2, gpu=1, ranks=3))
    pool.handle(submitted(3, gpu=1, ranks=3))

    starts = [job for index in range(4) for job in started(pool.finish(1, index))]

    assert starts == [2]
    assert started(pool.finish(2)) == [3]


@pytest.mark.parametrize("small", [{"gpu": 1}, {"gpu": "9GB"}, {"gpu": 1, "device_policy": "cuda-preferred"}])
def test_small_jobs_cannot_starve_a_gang(small):
    pool = gpu_nodes(a=2, b=2)
    pool.handle(submitted(1, gpu=1, array="0-3"))
    pool.handle(submitted(2, gpu=1, ranks=4))
    pool.handle(submitted(3, array="0-999%8", **small))

    assert [2 in started(pool.finish(1, index)) for index in range(4)] == [False, False, False, True]


def test_a_sweep_that_waits_for_another_node_does_not_cost_a_gang_its_hold():
    pool = gpu_nodes(a=1, b=2)
    pool.handle(submitted(1, gpu=1, on="a", array="0-99"))
    pool.handle(submitted(2, gpu=1, on="b"))
    pool.handle(submitted(3, gpu=1, on="b", ranks=2))

    assert pool.handle(submitted(4, gpu=1)) == []
    assert started(pool.finish(2)) == [3]


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ({"ranks": 2}, "aa"),
        ({"ranks": 3}, "bbb"),
        ({"ranks": 4}, "cccc"),
        ({"ranks": 6}, "bbbccc"),
        ({"ranks": 7}, "ccccbbb"),
        ({"ranks": 9}, "ccccbbbaa"),
        ({"nodes": 3}, "abc"),
        ({"ranks": 4, "nodes": 2}, "aabb"),
        ({"ranks": 5, "nodes": 2}, "bbbaa"),
    ],
)
def test_ranks_go_on_the_fewest_nodes_or_on_those_asked_for(options, nodes):
    pool = gpu_nodes(a=2, b=3, c=4)
    pool.handle(submitted(1, gpu=1, **options))

    assert "".join(pool.nodes_of(1)) == nodes


def test_ranks_get_distinct_cards_unless_they_may_share():
    pool = gpu_nodes(a=2)
    pool.handle(submitted(1, gpu="2GB", ranks=2))
    pool.handle(submitted(2, gpu="2GB", ranks=4, share_cards=True))

    assert pool.cards_of(1) == ["a/0", "a/1"]
    assert pool.cards_of(2) == ["a/0", "a/0", "a/1", "a/1"]


@pytest.mark.parametrize("options", [{"gpu": 2}, {"gpu": 1, "ranks": 2}, {"gpu": "4GB", "ranks": 2}])
def test_cards_joined_by_nvlink_are_preferred(options):
    peers = [(), ("n1/3",), (), ("n1/1",)]
    pool = pool_of(node(cards=[card(gib(16), nvlink_peers=linked) for linked in peers]))
    pool.handle(submitted(1, **options))

    assert pool.cards_of(1) == ["n1/1", "n1/3"]


@pytest.mark.parametrize(
    ("on", "nodes"),
    [
        ([], "abc"),
        (["a", "c"], "ac"),
        (["room=1"], "ab"),
        (["room=1", "room=2"], "abc"),
        (["room=1", "net=ib"], "b"),
    ],
)
def test_on_chooses_by_name_and_by_label(on, nodes):
    pool = pool_of(
        node("a", labels={"room": "1"}),
        node("b", labels={"room": "1", "net": "ib"}),
        node("c", labels={"room": "2", "net": "ib"}),
    )
    pool.handle(submitted(1, each_node=True, on=on))

    assert "".join(pool.nodes_of(1)) == nodes


def test_each_node_gives_a_gpu_where_there_is_one():
    pool = gpu_nodes(a=0, b=1)
    pool.handle(submitted(1, each_node=True, device_policy="cuda-preferred"))

    assert (pool.nodes_of(1), pool.cards_of(1)) == (["a", "b"], ["b/0"])


def test_other_gangs_fall_back_to_the_cpu_together():
    pool = gpu_nodes(a=0, b=1)
    pool.handle(submitted(1, ranks=2, device_policy="cuda-preferred"))

    assert (len(pool.nodes_of(1)), pool.cards_of(1)) == (2, [])


def test_each_node_waits_for_a_lost_node_but_not_for_a_drained_or_dead_one():
    pool = gpu_nodes(a=0, b=0, c=0)
    pool.handle(events.Drained("b", True))
    pool.handle(events.Left("c"))

    assert pool.handle(submitted(1, each_node=True)) == []
    assert pool.why_waiting(1) == "node c is lost"
    pool.handle(events.DeclaredDead("c"))
    assert pool.nodes_of(1) == ["a"]


def test_when_a_rank_fails_the_others_get_their_grace_time():
    pool = gpu_nodes(a=1, b=1)
    pool.handle(submitted(1, gpu=1, ranks=2, grace="30s"))
    pool.handle(submitted(2, gpu=1))
    pool.run(1)

    orders = pool.end(1, rank=1, code=3)

    assert [(name, stop.halt.grace) for name, stop in sent(orders, Stop)] == [("a", 30)]
    assert started(orders) == []
    assert started(pool.end(1, code=143, signal=15, at=pool.now - 60)) == [2]
    assert pool.ending(1) == ("failed", "rank 1 on b failed first: it exited with status 3")


def test_the_rank_that_failed_first_is_blamed_though_it_is_heard_of_last():
    pool = gpu_nodes(a=1, b=1)
    pool.handle(submitted(1, gpu=1, ranks=2))
    pool.run(1)
    pool.end(1, rank=0, code=1, at=pool.now + 2)
    pool.end(1, rank=1, code=139, signal=11, at=pool.now + 1, halt=None)

    assert pool.ending(1) == ("failed", "rank 1 on b failed first: it was killed by SIGSEGV")
    assert (pool.task(1).attempt.failed_rank, pool.task(1).attempt.exit_code) == (1, 139)


def test_a_rank_that_finishes_early_stops_nobody():
    pool = gpu_nodes(a=2)
    pool.handle(submitted(1, gpu=1, ranks=2))
    pool.run(1)

    assert sent(pool.end(1, rank=0), Stop) == []
    assert pool.task(1).state == "running"
    pool.end(1, rank=1)
    assert pool.jobs[1].outcome == "succeeded"


@pytest.mark.parametrize("halt", [None, StopRequest("peer", "rank 0 called MPI_Abort")])
def test_a_rank_that_open_mpi_aborts_over_a_dead_peer_is_not_blamed(halt):
    pool = pool_of(node())
    pool.handle(submitted(1, ranks=2))
    pool.run(1)

    pool.end(1, rank=1, code=5, at=pool.now, halt=halt)
    pool.end(1, rank=0, code=14, at=pool.now - 0.01, aborted=True, halt=None)

    assert pool.ending(1) == ("failed", "rank 1 on n1 failed first: it exited with status 5")
