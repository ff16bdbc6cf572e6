"""A card in MIG mode offers the instances that it has, each to one rank."""

import pytest

from hirsel.model.errors import BadRequest
from hirsel.model.gpus.partitions import MigInstance
from rigs.core import card, gib, mib, node, pool_of, started, stranger, submitted

INSTANCES = (
    MigInstance("MIG-large", "3g.20gb", mib(20_096)),
    MigInstance("MIG-a", "1g.5gb", mib(4_864)),
    MigInstance("MIG-b", "1g.5gb", mib(4_864)),
)


def cut(*instances, others=()):
    return pool_of(
        node(cards=[card(gib(40), "A100", mig_mode=True, instances=instances or INSTANCES), *others])
    )


def test_a_size_gets_the_smallest_instance_that_holds_it():
    pool = cut()

    for job in (1, 2, 3, 4):
        pool.handle(submitted(job, gpu="4GB"))

    assert [pool.cards_of(job) for job in (1, 2, 3)] == [["MIG-a"], ["MIG-b"], ["MIG-large"]]
    assert pool.why_waiting(4) == "needs 4 GiB on one card; the most free is 0 B"
    assert started(pool.finish(2)) == [4] and pool.cards_of(4) == ["MIG-b"]


def test_a_profile_waits_for_its_own_kind_and_is_not_starved():
    pool = cut(others=[gib(1)])
    pool.handle(submitted(1, gpu="5GB"))
    pool.handle(submitted(2, gpu="3G.20GB"))
    assert pool.why_waiting(2) == "needs a MIG instance of 3g.20gb; none is free"
    assert started(pool.handle(submitted(3, gpu="1g.5gb", ranks=2))) == [3]
    pool.handle(submitted(4, gpu="2GB"))
    pool.restart()
    pool.rejoin("n1", tickets=[pool.ticket(1), pool.ticket(3)])

    assert started(pool.finish(1)) == [2]
    assert (pool.cards_of(2), pool.cards_of(3)) == (["MIG-large"], ["MIG-a", "MIG-b"])


def test_an_instance_that_a_stranger_uses_is_not_given():
    pool = cut()
    pool.read("n1/0", stranger(mib(10), instance="MIG-large"))

    assert not started(pool.handle(submitted(1, gpu="10GB")))
    assert started(pool.handle(submitted(2, gpu="1GB"))) == [2]
    assert started(pool.read("n1/0")) == [1]


def test_a_compute_instance_that_shares_its_memory_is_given_only_by_profile():
    pool = cut(MigInstance("MIG-part", "1c.3g.20gb", mib(20_096)), others=[gib(16)])

    pool.handle(submitted(1, gpu="10GB"))
    pool.handle(submitted(2, gpu="10GB"))
    pool.handle(submitted(3, gpu="1c.3g.20gb"))

    assert (pool.cards_of(1), pool.cards_of(3)) == (["n1/1"], ["MIG-part"])
    assert (2, 0) not in pool.tasks


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        (1, "needs 1 whole card, but there are only MIG instances: 1g.5gb"),
        (0.5, "as in --gpu 3g.20gb."),
        ("2g.10gb", "no node has a MIG instance of 2g.10gb; there are: 1g.5gb"),
        ("20GB", "3g.20gb (19.6 GiB)"),
    ],
)
def test_what_no_instance_can_meet_is_refused(gpu, message):
    with pytest.raises(BadRequest) as refusal:
        cut().handle(submitted(1, gpu=gpu))

    assert message in str(refusal.value)
