"""MIG instances are made when jobs need them, kept, and rearranged."""

import pytest
from msgspec.structs import replace

from hirsel.devices.simulated.models import MODELS
from hirsel.model.errors import BadRequest
from hirsel.scheduling.resources.mig_layouts import full_layouts, layouts
from hirsel.scheduling.state import events
from rigs.cutting import CuttingPool

A100 = MODELS["a100-40gb"].mig_profiles


@pytest.fixture
def pool():
    return CuttingPool(n1="a100-40gb+mig")


def test_the_geometry_gives_the_known_counts_of_layouts():
    basic = tuple(profile for profile in A100 if profile.name != "1g.10gb")

    assert (len(list(layouts(basic))), full_layouts(basic)) == (298, 19)
    assert (len(list(layouts(A100))), full_layouts(A100)) == (723, 78)


@pytest.mark.parametrize("earlier", [[], ["1g.5gb"] * 7])
def test_small_requests_leave_room_for_larger_ones_and_the_whole_card_follows(pool, earlier):
    for job in [pool.submit(gpu=profile) for profile in earlier]:
        pool.complete(job)
    pool.complete(pool.submit(gpu="3g.20gb"))
    jobs = [pool.submit(gpu=profile) for profile in ("1g.5gb", "2g.10gb", "4g.20gb")]
    whole = pool.submit(gpu="7g.40gb")

    assert [pool.cuts_of(job)[0][2] for job in jobs] == [6, 4, 0]
    for job in jobs:
        assert not pool.placed(whole)
        pool.complete(job)
    assert pool.cuts_of(whole) == [("n1/0", "7g.40gb", 0)]


def test_an_idle_instance_is_kept_for_the_next_job_on_any_of_several_cards():
    pool = CuttingPool(n1="a100-40gb+mig:3")
    first = pool.submit(gpu="2g.10gb")
    pool.complete(first)

    second = pool.submit(gpu="2g.10gb", settle=False)

    assert not pool.device_orders and pool.cards_of(second) == pool.cards_of(first)


@pytest.mark.parametrize(
    ("size", "profile"), [("1GB", "1g.5gb"), ("5GB", "1g.10gb"), ("10GB", "3g.20gb"), ("20GB", "7g.40gb")]
)
def test_a_size_is_matched_on_bytes_and_not_on_names(pool, size, profile):
    assert pool.cuts_of(pool.submit(gpu=size))[0][1] == profile


def test_a_large_request_is_not_starved_by_a_stream_of_small_ones(pool):
    small = [pool.submit(gpu="1g.5gb") for _ in range(7)]
    large = pool.submit(gpu="4g.20gb")
    later = [pool.submit(gpu="1g.5gb") for _ in range(10)]

    for job in small:
        pool.complete(job)

    assert pool.placed(large)
    assert sum(map(pool.placed, later)) == 3  # beside it, and not in its way


@pytest.mark.parametrize(("other", "gpu"), [("t4", 1), ("a30+mig", "4g.24gb")])
def test_a_job_that_waits_for_another_card_does_not_take_away_that_protection(other, gpu):
    pool = CuttingPool(n1=f"{other},a100-40gb+mig")
    pool.submit(gpu=gpu), pool.submit(gpu=gpu)
    small = pool.submit(gpu="1g.5gb")
    large, later = pool.submit(gpu="7g.40gb"), pool.submit(gpu="1g.5gb")

    assert "the free room is kept for job" in pool.why_waiting(later)
    pool.complete(small)
    assert pool.placed(large)


def test_isolated_never_takes_a_share():
    pool = CuttingPool(n1="a100-80gb,a100-40gb+mig")
    pool.submit(gpu="75GB")
    jobs = [pool.submit(gpu="3GB", isolated=True) for _ in range(8)]

    assert {pool.cuts_of(job)[0][0] for job in jobs[:7]} == {"n1/1"}
    assert pool.why_waiting(jobs[7]) == "needs a MIG instance of at least 3 GiB; none is free"
    assert pool.cards_of(pool.submit(gpu="3GB")) == ["n1/0"]
    with pytest.raises(BadRequest, match="--isolated needs a card in MIG mode"):
        CuttingPool(n1="t4").submit(gpu="3GB", isolated=True)


def test_an_administrators_instance_is_used_but_never_in_line_to_go(pool):
    pool.cut_by_hand("n1/0", "1g.5gb", 0)

    assert pool.cuts_of(pool.submit(gpu="1g.5gb")) == [("n1/0", "1g.5gb", 0)]
    assert pool.cuts_of(pool.submit(gpu="3g.20gb")) == [("n1/0", "3g.20gb", 4)]
    with pytest.raises(BadRequest, match=r"instances that Hirsel did not make\n.*hand_over"):
        pool.submit(gpu="4g.20gb")


def test_a_card_has_one_instance_with_the_media_engines(pool):
    first, second = pool.submit(gpu="1g.5gb+me"), pool.submit(gpu="1g.5gb+me")

    assert pool.placed(first) and not pool.placed(second)


def test_slices_stay_held_until_the_node_answers_even_if_the_job_is_cancelled(pool):
    pool.complete(pool.submit(gpu="1g.5gb"))
    large = pool.submit(gpu="7g.40gb", settle=False)
    assert pool.why_waiting(large) == "its MIG instance is being made"
    pool.handle(events.Cancelled(large))

    small = pool.submit(gpu="1g.5gb", settle=False)

    assert not pool.placed(small)  # the idle 1g may be gone already
    pool.settle()
    assert pool.placed(small) and pool.jobs[large].outcome == "cancelled"


def test_a_gang_starts_only_when_every_node_has_its_instances():
    pool = CuttingPool(n1="a30+mig", n2="a30+mig")
    job = pool.submit(gpu="2g.12gb", ranks=4, settle=False)

    pool.step()
    assert not pool.placed(job)
    pool.step()
    assert len(set(pool.cards_of(job))) == 4 and all(each.startswith("MIG-") for each in pool.cards_of(job))


def test_an_array_makes_no_more_instances_than_it_has_tasks_or_may_run(pool):
    pool.submit(gpu="1g.5gb", array="0-1")
    pool.submit(gpu="1g.5gb", array="0-9%3")

    assert len(pool.cards["n1/0"].instances) == 5


@pytest.mark.parametrize("fault", ["link", "controller"])
def test_an_order_that_was_lost_is_made_anew(pool, fault):
    job = pool.submit(gpu="3g.20gb", settle=False)
    pool.device_orders.clear()
    pool.handle(events.Left("n1")) if fault == "link" else pool.restart()

    pool.rejoin("n1")
    pool.settle()

    assert pool.placed(job) and pool.task(job).attempt.number == 1


def test_a_card_that_cannot_be_cut_says_why_and_costs_no_attempt(pool):
    job = pool.submit(gpu="1g.5gb", no_requeue=True, settle=False)
    (_, order), sound = pool.device_orders.pop(), pool.cards["n1/0"]
    pool.cards["n1/0"] = replace(sound, cut_problem="the driver refuses")

    pool.tell("n1", prepared=(order.id,))

    assert not pool.device_orders and "card 0 on n1 cannot be cut: the driver refuses" in pool.why_waiting(
        job
    )
    pool.cards["n1/0"] = sound
    pool.tell("n1")
    pool.settle()
    assert pool.task(job).attempt.number == 1
