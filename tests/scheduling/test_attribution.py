"""Overruns, warnings, idleness and utilisation, for shares whose use can and cannot be measured."""

import pytest
from msgspec.structs import replace

from hirsel.model.gpus.cards import GpuProcess
from hirsel.model.gpus.memory_caps import caps_for
from hirsel.model.gpus.partitions import MigInstance
from hirsel.model.messages import Stop
from hirsel.model.quotas import Policy
from hirsel.model.units import GIB
from rigs.core import card, gib, mib, node, pool_of, sent, started, stranger, submitted


def running(*shares, size=16 * GIB):
    pool = pool_of(node(cards=[size], overrun_after=0))
    pool.core.state.policy = Policy(idle_end=20)
    for job, share in enumerate(shares, 1):
        pool.handle(submitted(job, gpu=share))
        pool.run(job)
    return pool


def stopped_within_a_minute(pool, *processes, **fields):
    stops = []
    for _ in range(12):
        stops += sent(pool.read("n1/0", *processes, **{"utilization": 100} | fields), Stop)
        pool.wait(5)
    return [(stop.ticket, stop.halt.cause) for _, stop in stops]


def warnings(pool, job=1):
    return list(pool.task(job).attempt.warnings.values())


def mean_utilization(pool, job):
    attempt = pool.core.state.jobs[job].live[0].attempt
    return attempt.utilization_sum / attempt.utilization_samples if attempt.utilization_samples else None


@pytest.mark.parametrize(
    ("total", "context"), [(40_960, 501), (143_771, 520), (81_559, 601), (81_559, 689), (183_359, 616)]
)
@pytest.mark.parametrize("share", [mib(256), gib(1), mib(1500), gib(4), gib(30)])
@pytest.mark.parametrize(("ranks", "nccl"), [(1, 0), (2, 700)])
def test_a_rank_that_fills_its_cap_runs_on_and_one_far_over_is_stopped(total, context, share, ranks, nccl):
    pool = pool_of(node(cards=[mib(total)] * 2, overrun_after=0))
    pool.handle(submitted(1, gpu=f"{share // mib(1)}MB", ranks=ranks))
    pool.run(1)
    full = int(caps_for(share, mib(total), gang=ranks > 1).variables["CUPY_GPU_MEMORY_LIMIT"]) + mib(
        context + nccl
    )

    assert pool.read("n1/0", pool.process(1, full)) == []
    assert full <= share or share < gib(4)
    assert sent(pool.read("n1/0", pool.process(1, share + gib(1.5 * ranks))), Stop)


def test_a_job_that_the_last_release_capped_runs_on_after_an_upgrade():
    pool = running("10GB", size=mib(81_559))

    assert pool.read("n1/0", pool.process(1, gib(10) - mib(512) + mib(689))) == []
    assert sent(pool.read("n1/0", pool.process(1, gib(10.5))), Stop)


UNATTRIBUTED = {
    "host pid": (lambda pool: [GpuProcess(pid=7, memory_bytes=gib(7))], "pids that do not exist"),
    "0 bytes": (lambda pool: [pool.process(1, 0)], "no size"),
    "no size": (lambda pool: [pool.process(1, None)], "no size"),
    "docker run": (lambda pool: [stranger(gib(7), user="root")], "`docker run`"),
    "not listed": (lambda pool: [stranger(0, graphics=True)], "does not list"),
}


@pytest.mark.parametrize(("processes", "why"), UNATTRIBUTED.values(), ids=UNATTRIBUTED)
def test_use_that_cannot_be_attributed_is_counted_once_is_not_idle_and_is_warned_of(processes, why):
    pool = running("8GB")

    assert stopped_within_a_minute(pool, *processes(pool), used_bytes=gib(7)) == []
    [warning] = warnings(pool)
    assert warning.startswith("shares are not being enforced on card 0 on n1") and why in warning
    assert mean_utilization(pool, 1) == 100
    assert started(pool.handle(submitted(2, gpu="8GB"))) == [2]


@pytest.mark.parametrize("processes", [each for each, _ in UNATTRIBUTED.values()], ids=UNATTRIBUTED)
def test_unattributed_use_beyond_the_lease_is_not_given_to_others(processes):
    pool = running("4GB")
    pool.read("n1/0", *processes(pool), used_bytes=gib(7))

    assert pool.handle(submitted(2, gpu="10GB")) == []
    assert "the most free is 9 GiB" in pool.why_waiting(2)


def test_a_containers_overrun_is_not_hidden_in_the_lease_of_a_later_one():
    pool = running("2GB")
    greedy = stranger(gib(7), user="root")
    pool.read("n1/0", greedy)
    pool.handle(submitted(2, gpu="6GB"))
    pool.run(2)

    pool.read("n1/0", greedy, replace(greedy, pid=10, memory_bytes=gib(1)))

    assert pool.handle(submitted(3, gpu="4GB")) == []
    assert "the most free is 3 GiB" in pool.why_waiting(3)


def test_a_stranger_who_was_there_first_is_not_taken_for_the_job():
    pool = running()
    pool.read("n1/0", stranger(gib(7)))
    pool.handle(submitted(1, gpu="8GB"))
    pool.run(1)

    assert stopped_within_a_minute(pool, stranger(gib(7))) == [(pool.ticket(1), "idle")]
    assert pool.handle(submitted(2, gpu="2GB")) == []
    assert not any("enforced" in each for each in warnings(pool))


def test_the_warning_goes_once_the_job_shows_a_process_of_its_own():
    pool = running("8GB")
    stopped_within_a_minute(pool, stranger(gib(7)))

    pool.read("n1/0", stranger(gib(7)), pool.process(1, gib(1)))

    assert warnings(pool) == [] and pool.handle(submitted(2, gpu="2GB")) == []


def test_one_odd_reading_gives_no_warning():
    pool = running("8GB")

    pool.read("n1/0", GpuProcess(pid=7, memory_bytes=gib(1)))
    pool.wait(2)
    pool.read("n1/0")

    assert warnings(pool) == []


def test_a_card_with_no_list_of_processes_calls_no_job_idle():
    pool = running("8GB")

    assert stopped_within_a_minute(pool, process_list="none", used_bytes=None, utilization=None) == []
    assert "not being enforced" in warnings(pool)[0]


def neighbours(pool, busy, sleeping):
    first, second = (pool.process(job, gib(2)) for job in (1, 2))
    return replace(first, utilization=busy), replace(second, pid=200, utilization=sleeping)


def test_a_sleeping_share_beside_a_busy_one_is_idle():
    pool = running("4GB", "4GB")

    assert stopped_within_a_minute(pool, *neighbours(pool, 98, 0)) == [(pool.ticket(2), "idle")]
    assert (mean_utilization(pool, 1), mean_utilization(pool, 2)) == (98, 0)


def test_a_cards_utilisation_is_credited_to_neither_of_two_shares_that_cannot_be_told_apart():
    pool = running("4GB", "4GB")

    assert stopped_within_a_minute(pool, *neighbours(pool, None, None)) == []
    assert (mean_utilization(pool, 1), mean_utilization(pool, 2)) == (None, None)


def test_a_share_with_no_process_has_no_utilisation_beside_a_busy_one():
    pool = running("4GB", "4GB")

    pool.read("n1/0", pool.process(1, gib(2)), utilization=100)

    assert (mean_utilization(pool, 1), mean_utilization(pool, 2)) == (100, 0)


def test_a_client_of_mps_is_not_idle_because_the_server_runs_its_kernels():
    pool = running("4GB")
    server = stranger(mib(30), command="nvidia-cuda-mps-server", utilization=100)

    assert stopped_within_a_minute(pool, server, replace(pool.process(1, gib(2)), utilization=0)) == []


def running_on_an_instance():
    pool = running(size=card(gib(40), mig_mode=True, instances=(MigInstance("MIG-a", "1g.5gb", gib(5)),)))
    for job in (1, 2):
        pool.handle(submitted(job, gpu="1g.5gb"))
    pool.run(1)
    return pool


def test_a_container_on_a_leased_mig_instance_is_not_idle():
    container = stranger(gib(4), user="root", instance="MIG-a")

    assert stopped_within_a_minute(running_on_an_instance(), container, utilization=None) == []


def test_a_mig_instance_is_free_only_once_its_last_process_is_unlisted():
    pool = running_on_an_instance()
    pool.read("n1/0", replace(pool.process(1, gib(4)), instance="MIG-a"))

    assert started(pool.end(1)) == []
    assert started(pool.read("n1/0")) == [2]
