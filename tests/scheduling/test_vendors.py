"""A job's ranks on one node never get the cards of two vendors."""

import random

import pytest

from hirsel.model.errors import BadRequest
from hirsel.model.jobs.spec import GpuRequest
from rigs.core import card, gib, node, pool_of, started, stranger, submitted


def mixed(*vendors, name="n1"):
    return node(name, cards=[card(gib(16), vendor=vendor) for vendor in vendors])


@pytest.mark.parametrize(
    "options",
    [{"gpu": 2}, {"gpu": 1, "ranks": 2}, {"gpu": "10GB", "ranks": 2}, {"gpu": 1, "ranks": "1:3"}],
    ids=str,
)
def test_a_job_passes_over_the_first_card_if_its_vendor_has_too_few(options):
    pool = pool_of(mixed("acme", "nvidia", "nvidia"))

    pool.handle(submitted(1, **options))

    assert pool.cards_of(1) == ["n1/1", "n1/2"]


@pytest.mark.parametrize(
    "options", [{"gpu": 2}, {"gpu": 1, "ranks": 2}, {"gpu": 0.5, "ranks": 3, "share_cards": True}], ids=str
)
def test_a_job_that_only_two_vendors_together_could_hold_is_refused(options):
    with pytest.raises(BadRequest, match="ever hold"):
        pool_of(mixed("acme", "nvidia")).handle(submitted(1, **options))


def test_a_job_waits_while_the_free_cards_are_of_two_vendors():
    pool = pool_of(mixed("nvidia", "nvidia", "acme"))
    pool.handle(submitted(1, gpu=1, array="0-2"))
    task_on = {pool.cards_of(1, index)[0]: index for index in range(3)}
    pool.handle(submitted(2, gpu=2))

    assert started(pool.finish(1, index=task_on["n1/0"]) + pool.finish(1, index=task_on["n1/2"])) == []
    assert started(pool.finish(1, index=task_on["n1/1"])) == [2]
    assert pool.cards_of(2) == ["n1/0", "n1/1"]


def test_a_gang_may_have_another_vendor_on_each_node():
    pool = pool_of(mixed("acme", "nvidia"), mixed("other", name="n2"))

    pool.handle(submitted(1, gpu=1, ranks=2))

    assert sorted(pool.nodes_of(1)) == ["n1", "n2"]


@pytest.mark.parametrize("seed", range(8))
def test_as_many_jobs_start_as_were_counted_and_each_has_one_vendor(seed):
    dice = random.Random(seed)
    vendors, cards = dice.choices(["acme", "nvidia"], k=7), dice.randint(2, 3)
    pool = pool_of(mixed(*vendors))
    count = pool.core.state.nodes["n1"].free().count(GpuRequest(cards=cards))

    jobs = [job for each in range(1, 6) for job in started(pool.handle(submitted(each, gpu=cards)))]

    assert len(jobs) == count == vendors.count("acme") // cards + vendors.count("nvidia") // cards
    for job in jobs:
        assert len({vendors[int(uuid.removeprefix("n1/"))] for uuid in pool.cards_of(job)}) == 1


def test_messages_count_the_cards_of_one_vendor():
    pool = pool_of(mixed("nvidia", "nvidia", "acme"))
    with pytest.raises(BadRequest, match="the largest has 2 cards"):
        pool.handle(submitted(1, gpu=3))

    pool.read("n1/0", stranger(gib(8)))
    pool.handle(submitted(2, gpu=2))

    assert pool.why_waiting(2).startswith("needs 2 whole cards; the most free on one node is 1")
