"""Cards that admit one CUDA context, and cards whose memory is the system's."""

import pytest

from hirsel.model.errors import BadRequest
from rigs.core import card, gib, mib, node, pool_of, started, stranger, submitted


def exclusive():
    return pool_of(node(cards=[card(gib(16), compute_mode="exclusive")]))


def integrated():
    return pool_of(node(cards=[card(gib(24), integrated=True)], mem=gib(24)))


def test_an_exclusive_card_runs_one_share_at_a_time():
    pool = exclusive()

    assert started(pool.handle(submitted(1, gpu="2GB"))) == [1]
    assert pool.handle(submitted(2, gpu=0.25)) == []
    assert "exclusive-process compute mode" in pool.why_waiting(2)
    assert started(pool.finish(1)) == [2]
    with pytest.raises(BadRequest, match="room for 1 at most"):
        pool.handle(submitted(3, gpu="2GB", ranks=2, share_cards=True))


@pytest.mark.parametrize(
    ("fields", "jobs"),
    [
        ({}, 0),
        ({"also_graphics": True}, 0),
        ({"graphics": True}, 1),
        ({"command": "nvidia-cuda-mps-server"}, 3),
    ],
)
def test_any_context_takes_an_exclusive_card_except_that_of_mps(fields, jobs):
    pool = exclusive()
    pool.read("n1/0", stranger(mib(100), **fields))

    assert len(pool.handle(submitted(1, gpu="2GB", array="0-2"))) == jobs


@pytest.mark.parametrize("gpu", ["22GB", 0.9, 1])
@pytest.mark.parametrize("order", [1, -1])
def test_an_integrated_cards_memory_is_not_also_leased_as_ram(gpu, order):
    pool, (first, second) = integrated(), [{"gpu": gpu}, {"mem": "22GB"}][::order]

    assert started(pool.handle(submitted(1, **first))) == [1]
    assert pool.handle(submitted(2, **second)) == []
    assert started(pool.finish(1)) == [2]


def test_one_jobs_share_and_ram_must_fit_together():
    pool = integrated()
    with pytest.raises(BadRequest, match="no one node can ever hold"):
        pool.handle(submitted(1, gpu="14GB", mem="14GB"))

    assert started(pool.handle(submitted(2, gpu="5GB", mem="5GB"))) == [2]
    assert pool.handle(submitted(3, gpu="10GB", mem="10GB")) == []
    assert pool.why_waiting(3).startswith("needs 10 GiB of RAM; the most free is 4 GiB")


def test_a_whole_integrated_card_covers_its_jobs_ram_and_bears_a_small_neighbour():
    pool = integrated()
    pool.handle(submitted(1, mem="1GB"))

    assert started(pool.handle(submitted(2, gpu=1, mem="8GB"))) == [2]


def test_jobs_that_ask_for_ram_do_not_starve_one_that_waits_for_the_card():
    pool = integrated()
    pool.handle(submitted(1, mem="10GB"))
    pool.handle(submitted(2, gpu="20GB"))

    assert pool.handle(submitted(3, mem="10GB")) == []
    assert started(pool.finish(1)) == [2]
