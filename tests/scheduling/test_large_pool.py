"""In a full pool, a pass looks into the cards of only those nodes that matter."""

from dataclasses import replace

import pytest

from hirsel.scheduling.dispatch import blockers
from hirsel.scheduling.placement.fit import place
from hirsel.scheduling.placement.packer import Packer
from hirsel.scheduling.policy.backfill import _first_where
from hirsel.scheduling.resources.capacity import Capacity
from rigs.core import gib, node, pool_of, started, submitted


def full_pool(nodes):
    """Every card is taken, by jobs that end one after another."""
    pool = pool_of(*(node(f"n{at}", cards=[gib(16)]) for at in range(nodes)))
    for job in range(1, nodes + 1):
        pool.handle(submitted(job, gpu=1, time=f"{60 + job}m"))
    return pool


def count_calls(patch, owner, name):
    calls, original = [], getattr(owner, name)
    patch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


def test_a_pass_looks_into_as_many_nodes_however_many_are_full(monkeypatch):
    def looks(nodes):
        pool = full_pool(nodes)
        for size in range(1, 13):
            pool.core.handle(submitted(100 + size, gpu=f"{size}GB"), pool.now)
        pool.core.handle(submitted(200, gpu=1, ranks=2), pool.now)
        assert [hold.job for hold in pool.core.state.plan.holds] == [101, 200]
        with monkeypatch.context() as patch:
            calls = count_calls(patch, Capacity, "usable")
            assert started(pool.core.handle(submitted(300, cpus=0.1), pool.now)) == [300]
        return len(calls)

    assert looks(8) == looks(24)


@pytest.mark.parametrize("gang", [{"ranks": 40}, {"each_node": True}], ids=str)
def test_to_say_who_blocks_a_wide_gang_takes_a_few_forecasts_of_each_node(gang, monkeypatch):
    pool = full_pool(40)
    pool.handle(submitted(100, gpu=1, **gang))
    calls = count_calls(monkeypatch, blockers, "capacity_without")

    assert pool.core.who_blocks(100).text == "the end of jobs 1, 2, 3, 4, 5 and 35 more would make room"
    assert len(calls) <= 4 * 40


def test_the_search_for_a_holds_start_finds_the_first_time_that_fits():
    for length in range(20):
        for first in range(length + 1):
            assert _first_where(list(range(length)), lambda at, first=first: at >= first) == first


def test_a_pass_reads_the_attempts_of_only_those_nodes_that_changed():
    pool = full_pool(8)
    pool.core.handle(submitted(100, gpu=1), pool.now)
    nodes = pool.core.state.nodes.values()
    before = [each.ends for each in nodes]

    assert started(pool.core.handle(submitted(101, cpus=0.1), pool.now)) == [101]

    assert None not in before
    assert sum(each.ends is not ends for each, ends in zip(nodes, before, strict=True)) == 1


def test_a_job_that_one_node_can_hold_is_not_tried_on_nodes_with_more_load(monkeypatch):
    capacities = [each.free_if_drained() for each in full_pool(8).core.state.nodes.values()]
    capacities = [replace(each, load=abs(at - 5)) for at, each in enumerate(capacities)]
    calls = count_calls(monkeypatch, Capacity, "usable")

    (chosen,) = place(submitted(100, gpu=1).spec.needs, capacities)

    assert {capacity.info.id for capacity, *_ in calls} == {chosen.node} == {capacities[5].info.id}


def test_a_gap_that_fits_the_least_share_and_the_least_ram_but_no_job_makes_no_job_worth_trying(monkeypatch):
    pool = pool_of(node(cards=[gib(16)], mem=gib(32)))
    pool.handle(submitted(1, gpu="12GB", mem="28GB"))
    for at in range(20):
        pool.handle(submitted(100 + at, gpu=f"{1000 + at}MB", mem="20GB"))
        pool.handle(submitted(200 + at, gpu=f"{9000 + at}MB", mem="1GB"))
    calls = count_calls(monkeypatch, Packer, "place")

    assert started(pool.core.handle(submitted(300, cpus=0.1), pool.now)) == [300]
    assert len(calls) < 10
    assert started(pool.handle(submitted(301, gpu="2GB", mem="2GB"))) == [301]
