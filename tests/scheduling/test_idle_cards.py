"""Which use of a card keeps it from being given out, for the readings of desktops, WSL2 and the GH200."""

import pytest
from msgspec.structs import replace

from hirsel.model.gpus.cards import GpuProcess, Survey
from hirsel.model.messages import Reading
from hirsel.model.units import MIB
from rigs.core import card, gib, mib, node, pool_of, started, stranger, submitted

XWAYLAND = GpuProcess(pid=22, graphics=True)


def daemon(size=450 * MIB, **fields):
    return stranger(size, user="root", also_graphics=True, **fields)


def watch(pool, seconds, *processes, **fields):
    """Gives the same reading twice a second, and returns the jobs that start."""
    jobs = started(pool.read("n1/0", *processes, **fields))
    for _ in range(int(seconds * 2)):
        pool.wait(0.5)
        jobs += started(pool.read("n1/0", *processes, **fields))
    return jobs


def leased(pool, job):
    return pool.task(job).attempt.ranks[0].place.leases[0].memory_bytes


IDLE = {
    "WSL2": (gib(8), (XWAYLAND,), {"used_bytes": mib(2880), "utilization": 7}),
    "WSL2 with no list": (gib(8), (), {"used_bytes": mib(2880), "utilization": 7}),
    "WSL2 with no utilisation": (gib(4), (), {"used_bytes": mib(2880)}),
    "WSL2 with a large desktop": (gib(24), (XWAYLAND,), {"used_bytes": gib(6), "utilization": 12}),
    "remote display": (gib(16), (daemon(),), {"utilization": 3}),
    "kept pages": (gib(96), (), {"used_bytes": gib(70), "utilization": 0}),
    "reserve": (gib(80), (), {"used_bytes": mib(869), "utilization": 0}),
}


@pytest.mark.parametrize(("size", "processes", "fields"), IDLE.values(), ids=IDLE)
@pytest.mark.parametrize("from_the_start", [True, False])
def test_an_idle_card_is_given_out_within_seconds(size, processes, fields, from_the_start):
    pool = pool_of(node(cards=[card(size, processes=processes, **fields) if from_the_start else size]))
    pool.read("n1/0", *processes, **fields)

    at_once = started(pool.handle(submitted(1, gpu=1)))

    assert at_once + watch(pool, 3, *processes, **fields) == [1]


WORKING = {
    "no size": ((stranger(None),), {"used_bytes": gib(3), "utilization": 0}),
    "no size and no total": ((stranger(None),), {"used_bytes": None}),
    "0 bytes": ((stranger(0),), {"used_bytes": gib(3), "utilization": 0}),
    "host pid": ((GpuProcess(pid=7, memory_bytes=gib(1)),), {"utilization": 0}),
    "hidden": ((), {"used_bytes": gib(2), "utilization": 60}),
    "hidden and slow": ((), {"used_bytes": gib(12), "utilization": 4}),
    "hidden behind a display": ((XWAYLAND,), {"used_bytes": gib(6), "utilization": 95}),
    "resting, seen from a container": (
        (),
        {"used_bytes": gib(6), "utilization": 0, "process_list": "partial"},
    ),
    "large simulator": ((daemon(gib(3)),), {"utilization": 0}),
    "small simulator": ((daemon(),), {"utilization": 90}),
}


@pytest.mark.parametrize(("processes", "fields"), WORKING.values(), ids=WORKING)
def test_a_strangers_work_keeps_the_card_until_it_ends(processes, fields):
    pool = pool_of(node(cards=[gib(16)]))
    pool.read("n1/0", *processes, **fields)

    assert pool.handle(submitted(1, gpu=1)) == []
    assert watch(pool, 10, *processes, **fields) == []
    assert "card 0 on n1 is used outside the pool" in pool.why_waiting(1)
    assert watch(pool, 3, utilization=0) == [1]


def test_a_hidden_strangers_pauses_do_not_free_the_card():
    pool = pool_of(node(cards=[card(gib(16), used_bytes=gib(10), utilization=0)]))
    pool.handle(submitted(1, gpu=1))

    for _ in range(5):
        assert watch(pool, 1.5, used_bytes=gib(10), utilization=0) == []
        assert watch(pool, 0.5, used_bytes=gib(10), utilization=90) == []


def test_a_hidden_stranger_who_resumes_has_the_card_again():
    pool = pool_of(node(cards=[gib(16)]))
    watch(pool, 5, used_bytes=gib(10), utilization=0)
    pool.read("n1/0", used_bytes=gib(10), utilization=90)

    assert pool.handle(submitted(1, gpu=1)) == []


def test_a_hidden_strangers_memory_is_not_taken_for_that_of_later_jobs():
    pool = pool_of(node(cards=[card(gib(16), utilization=90)]))
    pool.read("n1/0", used_bytes=gib(10))
    pool.handle(submitted(1, gpu="4GB"))
    pool.run(1)
    pool.read("n1/0", used_bytes=gib(10))

    assert pool.handle(submitted(2, gpu="4GB")) == []


def test_a_card_that_is_known_to_keep_pages_is_given_out_from_a_container_too():
    pool = pool_of(node(cards=[card(gib(96), keeps_pages=True, process_list="partial")]))
    watch(pool, 3, used_bytes=gib(70), utilization=0)

    assert started(pool.handle(submitted(1, gpu="90GB"))) == [1]


@pytest.mark.parametrize(("gpu", "size"), [("90GB", gib(90)), (0.75, gib(72))])
@pytest.mark.parametrize("left_by_a_job", [False, True])
def test_kept_pages_can_be_shared_where_the_driver_does_not_say_that_it_keeps_them(gpu, size, left_by_a_job):
    pool = pool_of(node(cards=[card(gib(96), used_bytes=0 if left_by_a_job else gib(55), utilization=0)]))
    if left_by_a_job:  # which grew after it was last listed
        pool.handle(submitted(1, gpu=1))
        pool.run(1)
        pool.read("n1/0", pool.process(1, gib(5)), utilization=100)
        pool.end(1)
    pool.read("n1/0", used_bytes=gib(55))

    assert pool.handle(submitted(2, gpu=gpu)) == []
    assert watch(pool, 3, used_bytes=gib(55)) == [2] and leased(pool, 2) == size


def test_memory_that_comes_beside_a_job_with_no_process_ending_is_not_taken_for_kept_pages():
    pool = pool_of(node(cards=[gib(80)]))
    pool.handle(submitted(1, gpu="30GB"))
    pool.run(1)
    watch(pool, 5, pool.process(1, gib(2)), used_bytes=gib(32), utilization=0)

    assert pool.handle(submitted(2, gpu="30GB")) == []


def test_a_desktop_is_not_taken_for_the_kept_pages_that_come_after_it():
    pool = pool_of(node(cards=[card(gib(96), used_bytes=gib(2), utilization=0)]))
    watch(pool, 3, used_bytes=gib(60))

    assert started(pool.handle(submitted(1, gpu=0.5))) == [1] and leased(pool, 1) == gib(47)


def test_the_second_half_fits_beside_a_desktop_after_a_restart_while_the_first_computes():
    hello = node(cards=[card(gib(12), used_bytes=gib(1), utilization=0)])
    pool = pool_of(hello)
    pool.handle(submitted(1, gpu=0.5))
    pool.run(1)
    busy = replace(hello.reading.survey.cards[0], processes=(pool.process(1, gib(4)),), used_bytes=gib(5))

    pool.restart()
    pool.rejoin("n1", tickets=[pool.ticket(1)], reading=Reading(Survey((replace(busy, utilization=100),))))

    assert started(pool.handle(submitted(2, gpu=0.5))) == [2] and leased(pool, 2) == gib(5.5)


def test_pages_that_an_ended_job_left_can_be_leased_beside_a_busy_neighbour():
    pool = pool_of(node(cards=[gib(96)]))
    for job, size in enumerate(("10GB", "80GB", "80GB"), 1):
        pool.handle(submitted(job, gpu=size))
    pool.run(1)
    pool.run(2)
    neighbour = pool.process(1, gib(8))
    pool.read("n1/0", neighbour, GpuProcess(pid=5, memory_bytes=gib(75), ticket=pool.ticket(2), rank=0))
    pool.end(2)

    assert watch(pool, 1, neighbour, used_bytes=gib(83), utilization=100) == []
    assert watch(pool, 2, neighbour, used_bytes=gib(83), utilization=100) == [3]


def test_a_size_is_not_promised_out_of_a_desktops_memory():
    pool = pool_of(node(cards=[card(gib(8), used_bytes=mib(2880), utilization=7)]))

    assert pool.handle(submitted(1, gpu="7GB")) == []
    assert "2.8 GiB of card 0 on n1 is taken by a desktop or the driver" in pool.why_waiting(1)


@pytest.mark.parametrize(
    ("processes", "used"), [((stranger(gib(1), graphics=True),), gib(1)), ((XWAYLAND,), mib(2880))]
)
@pytest.mark.parametrize(("fraction", "count"), [(0.5, 2), (0.25, 4), (0.1, 10), (0.6, 1)])
def test_fractions_divide_what_a_desktop_leaves(processes, used, fraction, count):
    pool = pool_of(node(cards=[gib(8)]))
    pool.read("n1/0", *processes, used_bytes=used, utilization=0)

    jobs = [job for job in range(1, 13) if pool.handle(submitted(job, gpu=fraction))]

    assert len(jobs) == count
    assert [leased(pool, job) for job in jobs] == [pytest.approx((gib(8) - used) * fraction)] * count


def test_the_second_half_fits_while_the_first_computes_and_the_desktop_grows():
    pool = pool_of(node(cards=[card(gib(8), processes=(XWAYLAND,), used_bytes=mib(2880), utilization=7)]))
    pool.handle(submitted(1, gpu=0.5))
    pool.run(1)
    browser = stranger(mib(100), graphics=True)
    watch(
        pool, 5, XWAYLAND, browser, pool.process(1, None), used_bytes=mib(2880 + 100 + 2000), utilization=100
    )

    assert started(pool.handle(submitted(2, gpu=0.5))) == [2]
    assert leased(pool, 1) + leased(pool, 2) == gib(8) - mib(2980)


def test_the_last_jobs_utilisation_does_not_hold_up_the_next_beside_a_desktop():
    pool = pool_of(node(cards=[card(gib(8), used_bytes=mib(2880), utilization=7)]))
    pool.handle(submitted(1, gpu=1))
    pool.handle(submitted(2, gpu=1))
    pool.run(1)
    watch(pool, 5, pool.process(1, None), used_bytes=gib(7), utilization=100)
    pool.end(1)

    assert started(pool.read("n1/0", used_bytes=mib(2880), utilization=80)) == [2]


def test_a_half_is_not_made_smaller_by_memory_that_the_last_job_has_yet_to_free():
    pool = pool_of(node(cards=[card(gib(8), used_bytes=gib(1), utilization=0)]))
    pool.handle(submitted(1, gpu=1))
    pool.handle(submitted(2, gpu=0.5))
    pool.run(1)
    pool.read("n1/0", pool.process(1, None), used_bytes=gib(7))
    pool.end(1)

    assert watch(pool, 1, used_bytes=gib(7)) == []
    assert watch(pool, 0, used_bytes=gib(1)) == [2] and leased(pool, 2) == gib(3.5)


def test_two_halves_fit_beside_a_desktop_that_has_just_appeared():
    pool = pool_of(node(cards=[gib(8)]))
    pool.read("n1/0", used_bytes=mib(2880), utilization=7)

    assert len(pool.handle(submitted(1, gpu=0.5, array="0-2"))) == 2
