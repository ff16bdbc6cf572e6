"""Offerings, their caps, and loans, in the one ledger. `max - used` more requests succeed, and no more."""

import contextlib
import random

import pytest

from hirsel.model.errors import BadRequest, Conflict, NotFound
from hirsel.model.external_leases import ExternalLeaseReport
from hirsel.scheduling.policy.offerings import catalogue
from hirsel.scheduling.state import events
from rigs.cutting import CuttingPool

NAMED = {
    "pair": {"gpu": 2},
    "share": {"gpu": "9GB", "cap": 11},
    "shares": {"gpu": "6GB", "count": 2},
    "third": {"gpu": 0.33, "gpu_model": "t4"},
    "apart": {"gpu": "8GB", "isolated": True},
    "twins": {"gpu": "1g.5gb", "count": 2},
    "desk": {"vgpu": "nvidia-357", "count": 3, "cap": 4},
}


def take(pool, name, as_job):
    """The job or loan that the request got at once, or `None`."""
    if as_job and not catalogue(pool.core.state)[name].for_guests:
        if pool.placed(job := pool.submit(gpu=name)):
            return pool.complete, job
        pool.handle(events.Cancelled(job))
        pool.settle()
        return None
    with contextlib.suppress(Conflict):
        return pool.give_back, pool.borrow(name)


@pytest.mark.parametrize("seed", range(25))
def test_the_counts_are_exact_whatever_went_before(seed):
    dice = random.Random(seed)
    pool = CuttingPool(
        n1="t4:2,a100-40gb+mig,v100-32gb+vgpu", n2="a30+mig,a100-40gb+mig,v100-32gb:2,v100-32gb+vgpu"
    )
    for name, fields in NAMED.items():
        pool.offer(name, **fields)
    names, held = list(catalogue(pool.core.state)), []
    for _ in range(12):
        for _ in range(dice.randrange(5)):
            held += filter(None, [take(pool, dice.choice(names), dice.random() < 0.5)])
        name = dice.choice([*names, *NAMED])
        used, most = pool.count(name)

        for more in range(1, most - used + 1):
            held.append(take(pool, name, dice.random() < 0.5))
            assert held[-1] and pool.count(name) == (used + more, most), name
        assert not take(pool, name, True) and not take(pool, name, False), name

        dice.shuffle(held)
        for _ in range(len(held) * 2 // 3):
            end, number = held.pop()
            end(number)


def test_capacity_held_for_a_waiting_job_is_neither_counted_nor_leased():
    pool = CuttingPool(n1="a100-40gb+mig")
    pool.submit(gpu="1g.5gb")
    assert pool.count("1g.5gb") == (1, 7)

    waiting = pool.submit(gpu="7g.40gb")

    assert pool.count("1g.5gb") == (1, 1)
    with pytest.raises(
        Conflict, match=f"1g.5gb is full: 1 / 1; held by job 1; room is kept for job {waiting}"
    ):
        pool.borrow("1g.5gb")


def test_a_job_waits_for_the_cap_and_a_gang_is_not_passed():
    pool = CuttingPool(n1="a100-80gb:4")
    pool.offer("small", gpu="1GB", cap=2)
    first, gang, later = pool.submit(gpu="small"), pool.submit(gpu="Small", ranks=2), pool.submit(gpu="small")

    assert pool.why_waiting(gang) == f"the offering small has a cap of 2; held by job {first}"
    assert pool.why_waiting(later) == f"job {gang}, ahead of it, waits for the cap of small"
    assert pool.count("small") == (1, 1) and pool.placed(pool.submit(gpu="1GB"))
    with pytest.raises(Conflict, match="a job waits for its cap"):
        pool.borrow("small")
    assert pool.cards_of(pool.submit(gpu="small", ranks=2, device_policy="cuda-preferred")) == []
    pool.complete(first)
    assert pool.placed(gang) and not pool.placed(later)
    pool.offer("small", gpu="1GB", cap=3)
    assert pool.placed(later)
    with pytest.raises(BadRequest, match="has a cap of 3, so it can never serve 4 ranks"):
        pool.submit(gpu="small", ranks=4)


def test_a_range_of_ranks_stops_at_the_cap_and_both_lists_of_models_hold():
    pool = CuttingPool(n1="t4:4,a30")
    pool.offer("old", gpu=1, gpu_model="t4", cap=3)

    assert len(pool.cards_of(pool.submit(gpu="old", ranks="1:4"))) == 3
    with pytest.raises(BadRequest, match="the offering old allows only t4"):
        pool.submit(gpu="old", gpu_model="a30")


def test_one_lease_can_take_an_offering_of_two_shares_twice_from_two_cards():
    pool = CuttingPool(n1="t4:2")
    pool.offer("shares", gpu="4GB", count=2)

    pool.borrow("shares", times=2)

    assert pool.count("shares") == (2, 3)


def test_a_wrong_name_lists_the_near_ones():
    pool = CuttingPool(n1="t4,v100-32gb+vgpu")

    with pytest.raises(NotFound, match=r"no offering 'nvidia357'; did you mean .*nvidia-357"):
        pool.borrow("nvidia357")
    with pytest.raises(NotFound, match=r"choose from gpu, nvidia-355.*\n.*choose a model with --gpu-model"):
        pool.submit(gpu="t4")
    with pytest.raises(BadRequest, match="only a guest can use"):
        pool.submit(gpu="nvidia-357")
    with pytest.raises(BadRequest, match="a guest cannot use"):
        pool.borrow("4GB", guest="g", kind="guest")
    with pytest.raises(NotFound, match="no offering 'nvidia-999'"):
        pool.offer("desk", vgpu="nvidia-999")


def test_a_card_keeps_to_one_size_even_before_its_first_vgpu_is_made():
    pool = CuttingPool(n1="v100-32gb+vgpu")
    pool.handle(
        events.LeaseRequested(id=50, offering="nvidia-357", kind="other", holder="a", new_uuid=lambda: "u")
    )

    with pytest.raises(
        Conflict, match=r"nvidia-356 has no room: 0 / 0; held by 'a' \(lease L50\) \(nvidia-357\)"
    ):
        pool.borrow("nvidia-356")


def test_a_lease_outlasts_the_controller_and_keeps_jobs_off_its_memory():
    pool = CuttingPool(n1="t4")
    loan = pool.borrow("10GB")
    pool.restart()
    pool.rejoin("n1")

    job = pool.submit(gpu="10GB")

    assert "10 GiB of card 0 on n1 is lent" in pool.why_waiting(job)
    pool.give_back(loan)
    assert pool.placed(job) and not pool.loans


def test_a_report_of_an_earlier_state_changes_nothing():
    pool = CuttingPool(n1="v100-32gb+vgpu")
    loan = pool.borrow("nvidia-357")
    pool.handle(events.LeaseReleased(loan))

    pool.tell(
        "n1", loans=(ExternalLeaseReport(loan, 0, "failed", "late"), ExternalLeaseReport(loan, 1, "returned"))
    )

    assert (pool.loans[loan].state, pool.loans[loan].problem) == ("returning", None)
    with pytest.raises(Conflict, match="still has leases"):
        pool.handle(events.Removed("n1"))


def test_a_mig_lease_is_not_held_until_a_reading_has_shown_its_instance():
    pool = CuttingPool(n1="a100-40gb+mig")
    pool.handle(events.LeaseRequested(id=1, offering="3g.20gb", kind="other", holder="cloud", new_uuid=str))

    pool.tell("n1", loans=(ExternalLeaseReport(1, 0, "ready"),))
    assert pool.loans[1].state == "making"

    pool.settle()
    assert pool.loans[1].state == "held"
    assert [lease.uuid for lease in pool.loans[1].leases] == [x.uuid for x in pool.cards["n1/0"].instances]
