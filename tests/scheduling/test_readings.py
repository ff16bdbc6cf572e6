"""What follows from monitors' readings: foreign memory, ranks over their share, and sick cards."""

import pytest

from hirsel.model.gpus.cards import GpuProcess
from hirsel.model.messages import Stop
from hirsel.scheduling.state import events
from rigs.core import gib, mib, node, pool_of, sent, started, stranger, submitted


def running_share(share="4GB", **settings):
    pool = pool_of(node(cards=[gib(16), gib(16)], **settings))
    pool.handle(submitted(1, gpu=share, retries=2, grace="7s"))
    pool.run(1)
    return pool


def foreign_bytes(pool):
    return pool.core.state.nodes["n1"].accounts()[0].foreign_bytes


def test_foreign_memory_is_taken_off_until_it_goes():
    pool = pool_of(node(cards=[gib(16)]))
    pool.read("n1/0", stranger(gib(10)))

    assert pool.handle(submitted(1, gpu="8GB")) == []
    assert pool.why_waiting(1) == (
        "needs 8 GiB on one card; the most free is 6 GiB; "
        "10 GiB of card 0 on n1 is used outside the pool by bob"
    )
    assert started(pool.read("n1/0", stranger(gib(8)))) == [1]


@pytest.mark.parametrize(
    ("process", "whole"),
    [
        (stranger(mib(256)), True),
        (stranger(mib(257)), False),
        (stranger(gib(2), graphics=True), True),
        (stranger(gib(8), graphics=True), False),
    ],
)
def test_a_display_server_does_not_block_a_whole_card(process, whole):
    pool = pool_of(node(cards=[gib(16)]))
    pool.read("n1/0", process)

    assert bool(pool.handle(submitted(1, gpu=1))) == whole


def test_two_halves_fit_beside_a_display_server():
    pool = pool_of(node(cards=[gib(16)]))
    pool.read("n1/0", stranger(mib(9), graphics=True))

    assert len(pool.handle(submitted(1, gpu=0.5, array="0-2"))) == 2


def test_a_lease_counts_whether_or_not_it_is_used():
    pool = pool_of(node(cards=[gib(16)]))
    pool.handle(submitted(1, gpu="10GB"))
    pool.run(1)
    pool.read("n1/0", pool.process(1, gib(1)))

    assert pool.handle(submitted(2, gpu="7GB")) == []
    assert foreign_bytes(pool) == 0


@pytest.mark.parametrize(("used", "foreign"), [(gib(3), 0), (gib(7), gib(3))])
def test_memory_with_no_known_owner_is_foreign_only_beyond_the_leases(used, foreign):
    pool = running_share("4GB")
    pool.read("n1/0", GpuProcess(pid=77), used_bytes=used)

    assert foreign_bytes(pool) == foreign


@pytest.mark.parametrize("gpu", [1, "10GB"])
def test_the_next_job_waits_until_the_driver_has_freed_an_ended_ranks_memory(gpu):
    pool = pool_of(node(cards=[gib(16)]))
    pool.handle(submitted(1, gpu=gpu))
    pool.handle(submitted(2, gpu=gpu))
    pool.run(1)
    process = pool.process(1, gib(9))
    pool.read("n1/0", process)

    assert started(pool.end(1) + pool.read("n1/0", process)) == []
    assert "has yet to free an ended process's memory" in pool.why_waiting(2)
    assert started(pool.read("n1/0")) == [2]


def test_no_second_job_is_evicted_while_the_first_victims_memory_is_freed():
    pool = pool_of(node(cards=[gib(16)]))
    for job in (1, 2):
        pool.handle(submitted(job, gpu="8GB", preemptible=True))
        pool.run(job)
    processes = [pool.process(job, gib(7)) for job in (1, 2)]
    pool.read("n1/0", *processes)
    pool.handle(submitted(3, gpu="8GB"))
    [victim], [spared] = (
        [job for job in (1, 2) if bool(pool.task(job).attempt.halt) == x] for x in (True, False)
    )

    assert started(pool.end(victim, code=143)) == []
    assert started(pool.read("n1/0", processes[spared - 1])) == [3]
    assert pool.task(spared).attempt.halt is None


def test_use_beyond_a_share_is_not_given_to_others():
    pool = pool_of(node(cards=[gib(16)], stops_overruns=False))
    pool.handle(submitted(1, gpu="4GB"))
    pool.run(1)
    pool.read("n1/0", pool.process(1, gib(12)))

    assert pool.handle(submitted(2, gpu="8GB")) == []
    pool.end(1)
    assert started(pool.read("n1/0")) == [2]


def test_a_rank_that_stays_over_its_share_is_stopped_and_not_retried():
    pool = running_share("4GB")
    assert pool.read("n1/0", pool.process(1, gib(7))) == []
    pool.wait(5)

    [(_, stop)] = pool.read("n1/0", pool.process(1, gib(3)), pool.process(1, gib(3)))

    reason = "it stayed over its GPU share: its peak was 7 GiB, and its share is 4 GiB"
    assert (stop.halt.cause, stop.halt.reason, stop.halt.grace) == ("overrun", reason, 7)
    assert pool.read("n1/0", pool.process(1, gib(6))) == []
    assert started(pool.end(1, code=0)) == []
    assert pool.ending(1) == ("failed", reason)


def test_brief_spikes_are_forgiven():
    pool = running_share("4GB")
    for used in (5, 5, 4, 5, 5, 4):
        assert pool.read("n1/0", pool.process(1, gib(used))) == []
        pool.wait(3)


def test_a_node_may_only_warn_of_overruns():
    pool = running_share("4GB", stops_overruns=False, overrun_after=0)

    assert pool.read("n1/0", pool.process(1, gib(6))) == []
    assert list(pool.task(1).attempt.warnings.values()) == [
        "it stayed over its GPU share: its peak was 6 GiB, and its share is 4 GiB"
    ]


def test_a_foreign_process_never_gets_a_rank_stopped():
    pool = running_share("4GB", overrun_after=0)

    assert pool.read("n1/0", pool.process(1, gib(4)), stranger(gib(11))) == []


def test_using_a_card_that_was_not_given_is_warned_of_and_keeps_others_off_it():
    pool = running_share("4GB")
    pool.read("n1/1", pool.process(1, gib(2)))

    assert list(pool.task(1).attempt.warnings.values()) == ["it uses card 1 on n1, which it was not given"]
    assert pool.handle(submitted(2, gpu=1)) == []
    assert started(pool.end(1)) == [2]


def test_a_finished_job_keeps_its_peak_and_mean_utilisation():
    pool = running_share("4GB")
    for used, utilization in ((1, 20), (3, 80), (2, None)):
        pool.read("n1/0", pool.process(1, gib(used)), utilization=utilization)
    pool.end(1)

    attempt = pool.task(1).attempt
    assert attempt.ranks[0].peak_gpu_bytes == gib(3)
    assert attempt.utilization_sum / attempt.utilization_samples == 50


def test_a_sick_card_is_passed_over_until_it_recovers():
    pool = pool_of(node(cards=[gib(16), gib(16)]))
    pool.read("n1/0", problem="it does not answer")
    pool.handle(submitted(1, gpu=1))

    assert pool.cards_of(1) == ["n1/1"]
    assert pool.handle(submitted(2, gpu=1)) == []
    assert started(pool.read("n1/0")) == [2]


def test_a_failure_on_a_sick_card_is_the_pools_fault():
    pool = pool_of(node(cards=[gib(16), gib(16)]))
    pool.handle(submitted(1, gpu=1))
    pool.run(1)

    assert sent(pool.read("n1/0", problem="it fell off the bus"), Stop) == []
    assert started(pool.end(1, code=1)) == [1]
    assert pool.cards_of(1) == ["n1/1"]
    assert pool.task(1).failures == 0
    assert pool.task(1).attempts[0].reason == (
        "exited with status 1, and card 0 on n1 is unhealthy: it fell off the bus"
    )


def test_a_node_may_come_back_with_another_card():
    pool = pool_of(node(cards=[gib(16)]))
    pool.handle(submitted(1, gpu=1, array="0-1"))
    pool.handle(events.Left("n1"))

    pool.rejoin("n1", reading=node(cards=[gib(16)] * 2).reading, tickets=[pool.ticket(1)])

    assert pool.cards_of(1, 1) == ["n1/1"]
