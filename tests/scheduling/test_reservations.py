"""Reservations, and jobs that begin at a time."""

import re

import pytest

from hirsel.model.errors import BadRequest, Conflict, Denied, NotFound
from hirsel.model.messages import Stop
from hirsel.model.reservations import Allowance
from hirsel.model.times import parse_time
from hirsel.scheduling.state import events
from rigs.core import card, gib, node, pool_of, sent, started, submitted

HOUR = 3600


def cards(count, name="n1", **fields):
    return node(name, cards=[gib(16)] * count, **fields)


def stops(orders):
    return [(order.ticket, order.halt.grace) for _, order in sent(orders, Stop)]


def refusal(call, *arguments, kind=BadRequest, **options):
    with pytest.raises(kind) as caught:
        call(*arguments, **options)
    return str(caught.value)


def earliest(pool, message):
    """The seconds from now that a refusal offers."""
    return parse_time(re.search(r"would do is (.*)\.$", message)[1], "it", pool.now) - pool.now


def lease(id):
    return events.LeaseRequested(id=id, offering="gpu", kind="other", holder="cloud", new_uuid=str)


def test_only_its_own_jobs_run_on_a_reservation_and_only_there():
    pool = pool_of(cards(2))
    pool.reserve(1, 0, HOUR)

    assert started(pool.handle(submitted(1, "bob", gpu=1, time="1m", preemptible=True))) == [1]
    assert started(pool.handle(submitted(2, "bob", gpu="1GB", time="1m", preemptible=True))) == []
    assert "reservation R1 has cards on n1 until" in pool.why_waiting(2)
    assert started(pool.handle(submitted(3, gpu=1, reservation="R1"))) == [3]
    assert pool.cards_of(3) == pool.booked(1) != pool.cards_of(1)

    pool.handle(events.Cancelled(2))
    pool.finish(1)
    assert started(pool.handle(submitted(4, gpu=1, reservation="r1"))) == []
    assert pool.why_waiting(4) == "it waits for room in reservation R1; its cards are held by job 3"


@pytest.mark.parametrize(
    ("options", "starts"),
    [({"time": "59m"}, True), ({"time": "61m"}, False), ({}, False), ({"preemptible": True}, True)],
)
def test_until_then_others_use_the_cards_if_they_will_be_gone(options, starts):
    pool = pool_of(cards(1))
    pool.reserve(1, HOUR, 2 * HOUR)

    assert started(pool.handle(submitted(1, "bob", gpu=1, **options))) == [1] * starts
    if not starts:
        assert "reservation R1 has cards on n1 from" in pool.why_waiting(1)
        assert started(pool.handle(submitted(2, "bob", gpu=1, time="10m"))) == [2]
        pool.finish(2)
        assert started(pool.wait(2 * HOUR)) == [1]


def test_preemptible_jobs_get_their_grace_time_and_are_gone_at_the_start():
    pool = pool_of(cards(1))
    pool.reserve(1, HOUR, 2 * HOUR)
    pool.handle(submitted(1, "bob", gpu=1, preemptible=True, grace="5m", array="0-9"))
    pool.handle(submitted(2, gpu=1, reservation=1))
    pool.run(1)
    assert pool.why_waiting(2).startswith("reservation R1 starts at ")

    assert stops(pool.wait(HOUR - 303)) == []
    assert stops(pool.wait(1)) == [(pool.ticket(1), 300)]
    assert stops(pool.wait(1)) == []
    assert started(pool.end(1)) == []
    assert pool.task(1).attempt.reason == "it was preempted for reservation R1"
    assert (pool.task(1).state, pool.task(1).requeues) == ("queued", 0)
    assert started(pool.wait(300)) == []
    assert started(pool.wait(1)) == [2]


@pytest.mark.parametrize(("notice", "waits", "grace"), [(42, 20, 20), (0, 1, 60)])
def test_short_notice_shares_the_time_between_running_and_saving(notice, waits, grace):
    pool = pool_of(cards(1))
    pool.handle(submitted(1, "bob", gpu=1, preemptible=True))
    pool.run(1)
    pool.reserve(1, notice, HOUR)

    assert stops(pool.wait(waits)) == [(pool.ticket(1), grace)]


def test_a_job_whose_limit_ends_in_time_runs_to_it_and_is_gone_at_the_start():
    pool = pool_of(cards(1))
    pool.reserve(1, HOUR, 2 * HOUR)
    pool.handle(submitted(1, "bob", gpu=1, time="59m", grace="10m"))
    pool.run(1)

    assert stops(pool.wait(HOUR - 3)) == []
    assert stops(pool.wait(1)) == [(pool.ticket(1), 0)]
    pool.end(1, code=137)
    assert pool.ending(1) == ("failed", "it reached its time limit of 59m")


def test_two_reservations_never_share_a_card_and_a_refusal_gives_a_time_that_works():
    pool = pool_of(cards(2))
    pool.reserve(1, HOUR, 3 * HOUR)
    pool.reserve(1, 2 * HOUR, 4 * HOUR)
    pool.reserve(2, 4.5 * HOUR, 6 * HOUR)

    message = refusal(pool.reserve, 2, 2 * HOUR, 3 * HOUR, kind=Conflict)
    assert "none is free: reservation R1 lasts" in message and earliest(pool, message) == 6 * HOUR
    assert earliest(pool, refusal(pool.reserve, 2, 2 * HOUR, 2.5 * HOUR)) == 4 * HOUR
    pool.reserve(2, 4 * HOUR, 4.5 * HOUR)


def test_a_running_job_is_never_booked_away():
    pool = pool_of(cards(2))
    pool.handle(submitted(1, "bob", gpu=1))
    pool.handle(submitted(2, "bob", gpu="1GB", time="2h"))
    pool.run(2)

    message = refusal(pool.reserve, 2, 9 * HOUR, 10 * HOUR)
    assert "job 1 has no time limit" in message and "No time can be promised" in message
    message = refusal(pool.reserve, 1, HOUR, 2 * HOUR)
    assert "job 2 may run until" in message
    pool.reserve(1, earliest(pool, message), 5 * HOUR)
    assert pool.booked(1) == pool.cards_of(2)


def test_bad_requests_name_their_cause():
    pool = pool_of(cards(2))

    assert "is in the past" in (message := refusal(pool.reserve, 1, -HOUR, HOUR)) and "do is now" in message
    assert "is not after --from" in refusal(pool.reserve, 1, HOUR, HOUR)
    assert "the pool has 2 such cards" in refusal(pool.reserve, 3, 0, HOUR)
    assert "no card is of the model" in refusal(pool.reserve, 1, 0, HOUR, models=("h100",))
    assert "matches no node" in refusal(pool.reserve, 1, 0, HOUR, on=("n9",))
    assert "no offering" in refusal(pool.reserve, "huge", 0, HOUR)
    assert "no reservation R1" in refusal(pool.handle, submitted(1, reservation=1), kind=NotFound)
    pool.reserve(1, 0, HOUR)
    assert "it has 1 card on n1" in refusal(pool.handle, submitted(1, gpu=2, reservation=1))
    assert "R1 ends" in refusal(pool.handle, submitted(1, reservation=1, begin=pool.now + HOUR))
    assert "in the past" in refusal(pool.handle, submitted(1, begin=pool.now - 60))


def test_cards_are_on_as_few_nodes_as_the_empty_pool_would_need():
    pool = pool_of(cards(2, "a"), cards(2, "b"))
    pool.reserve(1, 0, HOUR, on=("a",))
    pool.reserve(1, 0, 2 * HOUR, on=("b",))

    message = refusal(pool.reserve, 2, 0, HOUR)
    assert "not on 1 node" in message and earliest(pool, message) == HOUR
    pool.reserve(4, 2 * HOUR, 3 * HOUR)
    pool.handle(submitted(1, gpu=1, ranks=4, reservation=3))
    assert started(pool.wait(2 * HOUR)) == [1]


def test_a_reservation_moves_off_a_sick_card_if_it_can():
    pool = pool_of(node("n1", cards=[card(gib(16), "A100"), card(gib(16)), card(gib(16), "A100")]))
    pool.reserve(1, HOUR, 2 * HOUR, models=("a100",))
    pool.reserve(1, HOUR, 2 * HOUR, models=("a100",))
    pool.handle(submitted(1, gpu=1, reservation=1))
    pool.read("n1/0", problem="it has fallen off the bus")

    assert started(pool.wait(HOUR)) == []
    assert "card 0 on n1 is unhealthy, and no other card is free" in pool.why_waiting(1)
    pool.handle(events.Unreserved(2))
    assert started(pool.wait(10)) == [1]
    assert pool.booked(1) == pool.cards_of(1) == ["n1/2"]


def test_a_reservation_moves_whole_and_off_a_node_under_maintenance():
    pool = pool_of(cards(2, "a"), cards(2, "b"))
    pool.reserve(2, HOUR, 2 * HOUR)
    pool.read("a/1", problem="it is too hot")
    pool.wait(1)
    assert pool.booked(1) == ["b/0", "b/1"]

    pool.read("a/1")
    pool.drain("b", at=3 * HOUR)
    assert pool.booked(1) == ["b/0", "b/1"]
    pool.drain("b", at=1.5 * HOUR, until=5 * HOUR)
    assert pool.booked(1) == ["a/0", "a/1"]
    assert earliest(pool, refusal(pool.reserve, 2, HOUR, 2 * HOUR, on=("b",))) == 5 * HOUR


def test_reservations_and_times_outlast_a_restart():
    pool = pool_of(cards(1, "a"), cards(1, "b"))
    pool.reserve(1, HOUR, 2 * HOUR)
    pool.handle(submitted(1, gpu=1, reservation=1))
    pool.handle(submitted(2, begin=pool.now + 60))
    pool.restart()
    assert started(pool.rejoin("b") + pool.wait(1) + pool.rejoin("a")) == []

    assert pool.booked(1) == ["a/0"]
    assert pool.why_waiting(2).startswith("it is to begin at ")
    assert started(pool.wait(59)) == [2]
    assert started(pool.wait(HOUR)) == [1]


def test_at_its_end_its_jobs_become_ordinary_and_running_ones_make_way():
    pool = pool_of(cards(1))
    pool.reserve(1, 0, HOUR)
    pool.handle(submitted(1, gpu=1, reservation=1))
    pool.run(1)
    assert stops(pool.wait(2 * HOUR)) == []

    assert stops(pool.handle(submitted(2, "bob", gpu=1))) == [(pool.ticket(1), 60)]
    assert started(pool.end(1)) == [2]
    assert started(pool.finish(2)) == [1]


def test_its_job_makes_way_for_the_next_reservation_and_can_be_retried_later():
    pool = pool_of(cards(1))
    pool.reserve(1, 0, HOUR)
    pool.handle(submitted(1, gpu=1, reservation=1, no_requeue=True))
    pool.run(1)
    pool.reserve(1, HOUR, 2 * HOUR, user="bob")

    assert stops(pool.wait(HOUR - 62)) == [(pool.ticket(1), 60)]
    pool.end(1)
    pool.wait(2 * HOUR)
    assert started(pool.retry(1)) == [1]


def test_an_update_cannot_make_a_job_outstay_a_reservation():
    pool = pool_of(cards(2))
    pool.reserve(2, HOUR, 2 * HOUR)
    pool.handle(submitted(1, "bob", gpu=1, time="10m"))
    pool.handle(submitted(2, "bob", gpu=1, preemptible=True))

    assert "would then run into reservation R1" in refusal(pool.update, 1, time="2h")
    assert "would then run into reservation R1" in refusal(pool.update, 2, preemptible=False)
    assert "is running" in refusal(pool.update, 2, reservation=1)
    pool.update(1, time="50m")
    pool.update(1, time="2h", preemptible=True)


def test_leases_and_reservations_keep_off_each_other():
    pool = pool_of(cards(2))
    pool.reserve(1, 100 * HOUR, 101 * HOUR)
    pool.handle(lease(1))

    assert [x.uuid for x in pool.loans[1].leases] != pool.booked(1)
    assert "cannot have the cards of reservation R1" in refusal(pool.handle, lease(2))
    assert "is leased to 'cloud'" in refusal(pool.reserve, 2, HOUR, 2 * HOUR)


def test_a_booked_card_keeps_a_cpu_and_its_job_goes_first():
    pool = pool_of(cards(1, cpus=4))
    pool.reserve(1, 0, HOUR)
    for job in range(1, 6):
        pool.handle(submitted(job, "bob", priority=1000))
    assert "R1 keeps CPUs on n1" in pool.why_waiting(4)

    pool.handle(submitted(6, gpu=1, cpus=2, reservation=1))
    assert started(pool.finish(1)) == [6]


def test_a_hold_is_not_made_on_a_card_that_will_be_booked_by_then():
    pool = pool_of(cards(1, "a"), cards(1, "b"))
    pool.handle(submitted(1, gpu=1, time="1h", on="a"))
    pool.handle(submitted(2, gpu=1, time="3h", on="b"))
    pool.reserve(1, 2.5 * HOUR, 9 * HOUR)
    pool.handle(submitted(3, gpu=1, time="2h"))

    assert [(hold.job, list(hold.by_node)) for hold in pool.core.state.plan.holds] == [(3, ["b"])]


def test_what_a_user_may_book():
    pool = pool_of(cards(4))
    allowance = Allowance(gpus=2, gpu_hours=5, ahead=24 * HOUR)
    pool.reserve(2, HOUR, 2 * HOUR, allowance=allowance)

    assert "3 cards booked at once" in refusal(pool.reserve, 1, 0, 2 * HOUR, allowance=allowance, kind=Denied)
    assert "6 GPU-hours" in refusal(pool.reserve, 2, 2 * HOUR, 4 * HOUR, allowance=allowance)
    assert "within 1d" in refusal(pool.reserve, 1, 24 * HOUR, 25 * HOUR, allowance=allowance)
    pool.reserve(2, 2 * HOUR, 3 * HOUR, allowance=allowance)
    pool.reserve(2, HOUR, 3 * HOUR, user="bob", allowance=allowance)


def test_begin_can_be_moved_either_way():
    pool = pool_of(cards(1))
    pool.handle(submitted(1, begin=pool.now + 60))
    pool.update(1, begin=pool.now + HOUR)

    assert started(pool.wait(120)) == []
    assert started(pool.update(1, begin=pool.now)) == [1]


def test_a_retry_does_not_wait_for_a_node_outside_its_reservation():
    pool = pool_of(cards(1, "a"), cards(1, "b"))
    pool.reserve(1, 0, HOUR)
    pool.handle(submitted(1, gpu=1, reservation=1, retries=1))

    assert started(pool.finish(1, code=1)) == [1]


def test_a_hold_is_given_up_once_its_job_could_no_longer_end_in_time():
    pool = pool_of(cards(2))
    pool.handle(submitted(1, gpu=1, preemptible=True, priority=1))
    pool.reserve(2, 2 * HOUR, 3 * HOUR)
    pool.handle(submitted(2, gpu=2, time="90m"))

    assert started(pool.handle(submitted(3, gpu=1, time="10m", priority=-1))) == []
    assert started(pool.wait(HOUR)) == [3]
