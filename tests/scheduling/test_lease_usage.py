"""Leases and pods are charged for their GPU time."""

from collections import Counter

import pytest

from hirsel.model.external_leases import ExternalLeaseReport
from hirsel.model.pods import PodUse
from hirsel.scheduling.leases.transitions import on_lease_reports
from hirsel.scheduling.state import events
from rigs.core import gib, node, pool_of


def lease(pool, id, offering, kind, holder):
    pool.handle(events.LeaseRequested(id=id, offering=offering, kind=kind, holder=holder, new_uuid=str))


def tallied(pool, field="leased"):
    pool.core.handle(events.Tallied(), pool.now)
    return Counter({name: getattr(tally, field) for _, name, tally in pool.core.take_changes().usage})


def test_a_lease_is_charged_until_it_is_returned_and_counts_for_no_user():
    pool = pool_of(node(cards=[gib(16)] * 2))
    lease(pool, 1, "gpu", "other", "ada")
    lease(pool, 2, "4GB", "other", "cloud")
    pool.now += 20
    pool.handle(events.LeaseReleased(1))
    state = pool.core.state
    on_lease_reports(state, state.nodes["n1"], [ExternalLeaseReport(1, state.loans[1].version, "returned")])
    pool.now += 20

    assert tallied(pool) == {"lease:ada": 20, "lease:cloud": 10}
    assert list(state.ledger.lease_usage.holders) == ["lease:cloud"] and not state.user("ada").weight(
        pool.now
    )


def test_a_pod_is_charged_for_its_part_and_kubernetes_for_the_rest():
    pool = pool_of(node(cards=[gib(16)]))
    lease(pool, 1, "gpu", "kubernetes", "hirsel.io/gpu")
    use = PodUse(
        namespace="ml",
        name="train",
        container="c",
        resource="r",
        card_uuid="n1/0",
        leases=("L1",),
        memory_bytes=gib(4),
    )
    for uses in ([use], [use], []):
        pool.handle(events.PodsSeen("n1", uses))
        pool.now += 10

    assert tallied(pool) == {"pod:ml/train": 5, "kubernetes:hirsel.io/gpu": 25}


def test_a_leases_idle_time_is_counted():
    pool = pool_of(node(cards=[gib(16)]))
    lease(pool, 1, "gpu", "other", "cloud")
    for utilization in (0, 0, 90):
        pool.read("n1/0", utilization=utilization)
        pool.now += 10

    assert tallied(pool, "idle") == {"lease:cloud": pytest.approx(10)}
