"""A request that can never be met is refused at once, and one that merely has to wait is not."""

import pytest

from hirsel.model.errors import BadRequest
from hirsel.scheduling.state import events
from rigs.core import card, gib, node, pool_of, stranger, submitted


def lab():
    return pool_of(
        node("gpu-1", cards=[gib(16)] * 4, cpus=8, mem=gib(64), labels={"room": "b12"}),
        node("gpu-2", cards=[card(gib(79.2), "A100")] * 2, cpus=16, mem=gib(128), labels={"room": "c3"}),
        node("cpu-1", cpus=32, mem=gib(32)),
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"gpu": "100GB"},
            "no card can ever hold --gpu 100GB; the largest is 79.2 GiB (A100 on gpu-2)\n"
            "For several cards, ask for --gpu 2.",
        ),
        ({"gpu": "1g.10gb"}, "no node has a MIG instance; for a share of a card, ask for --gpu 10GB"),
        ({"gpu": "80GB"}, "For a whole card, ask for --gpu 1."),
        ({"gpu": "20GB", "gpu_model": "t4"}, "the largest is 16 GiB (Tesla T4 on gpu-1)"),
        ({"gpu": 10}, "the largest has 4 cards (gpu-1)\nA bare number counts cards."),
        ({"gpu_model": "a1000"}, "'a1000'; did you mean a100?\nThere are: A100, Tesla T4."),
        ({"gpu": 1, "on": "cpu-1"}, "no node that matches --on cpu-1 has a GPU"),
        ({"cpus": 33}, "no node can ever hold 33 CPUs; the largest has 32 CPUs (cpu-1)"),
        ({"cpus": 33, "gpu": 9, "device_policy": "cuda-preferred"}, "no node can ever hold 33 CPUs"),
        ({"mem": "1TB"}, "no node can ever hold 1 TiB of RAM; the largest has 128 GiB (gpu-2)"),
        ({"gpu": 1, "cpus": 32}, "no one node can ever hold 1 whole card and 32 CPUs"),
        ({"on": "gpu2"}, "--on 'gpu2' matches no node; did you mean gpu-2?"),
        ({"on": "gpu-1,room=b21"}, "did you mean room=b12?"),
        ({"on": "gpu-2,room=b12"}, "no node matches all of --on gpu-2,room=b12"),
        ({"nodes": 4}, "--nodes 4 can never be met; it has only 3 nodes to choose from"),
        ({"ranks": 7, "gpu": 1}, "7 ranks, each with 1 whole card and 1 CPU; it has room for 6 at most"),
        ({"ranks": 6, "nodes": 2, "gpu": 1}, "it has room for 5 at most"),
        ({"ranks": 7, "gpu": "1GB"}, "unless you pass --share-cards."),
        ({"each_node": True, "gpu": 1}, "--each-node cannot be met: cpu-1 can never hold 1 whole card"),
    ],
)
def test_the_impossible_is_refused_by_name(options, message):
    pool = lab()

    with pytest.raises(BadRequest) as refusal:
        pool.handle(submitted(1, **options))

    assert message in str(refusal.value)
    assert pool.jobs == {}


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([], "the pool has no nodes"),
        ([node()], "this pool has no GPU\n`hirsel doctor` says why"),
        ([node(cards=[card(gib(40), mig_mode=True)])], "this pool has no GPU outside MIG mode"),
    ],
)
def test_a_pool_with_no_usable_card_says_so(nodes, message):
    with pytest.raises(BadRequest, match=message):
        pool_of(*nodes).handle(submitted(1, gpu=1))


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        (lambda pool: pool.handle(events.Left("n1")), "node n1 is lost"),
        (lambda pool: pool.handle(events.Drained("n1", True)), "node n1 is draining"),
        (lambda pool: pool.read("n1/0", problem="it fell off the bus"), "card 0 on n1 is unhealthy"),
        (lambda pool: pool.read("n1/0", stranger(gib(15))), "used outside the pool by bob"),
    ],
)
def test_passing_trouble_makes_a_job_wait_instead(trouble, reason):
    pool = pool_of(node(cards=[gib(16)]), node("cpus"))
    trouble(pool)

    assert pool.handle(submitted(1, gpu=1)) == []
    assert reason in pool.why_waiting(1)


def test_an_impossible_update_leaves_the_job_as_it_was():
    pool = lab()
    pool.handle(submitted(1, gpu="10GB"))

    with pytest.raises(BadRequest, match="no card can ever hold"):
        pool.update(1, gpu="1TB", priority=5)

    assert pool.core.state.jobs[1].job.spec == submitted(1, gpu="10GB").spec
