"""`--gpu auto`, through the scheduling core."""

import random

import pytest
from msgspec.structs import replace

from hirsel.controller.views.auto_shares import share_view
from hirsel.model.errors import BadRequest
from hirsel.model.gpus.cards import GpuProcess, Survey
from hirsel.model.gpus.memory_caps import cap_bytes
from hirsel.model.gpus.partitions import MigInstance
from hirsel.model.jobs.factors import factors_of
from hirsel.model.jobs.spec import AutoShare
from hirsel.model.jobs.sweeps import parse_sweep
from hirsel.model.messages import Reading
from hirsel.model.offerings import parse_offering
from hirsel.model.quotas import Quota
from hirsel.model.units import GIB
from hirsel.scheduling.lifecycle import gpu_peaks
from hirsel.scheduling.state import events
from rigs.core import card, gib, mib, node, pool_of, started_tasks, submitted
from rigs.cutting import CuttingPool

OOM = b"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
GENEROUS = pytest.approx(gib(80) * 0.67, rel=0.001)


def one_card():
    return pool_of(node(cards=[gib(80)]))


def submit(pool, job, program="train.py", grid="", **options):
    factors = ()
    if grid:
        parsed = parse_sweep(grid.encode().split(), None)
        factors, options["array"] = factors_of(parsed.sweep, parsed.tasks, bytes), f"0-{parsed.tasks - 1}"
    event = submitted(job, **{"gpu": "auto"} | options)
    event.auto = AutoShare(program, factors=factors)
    return pool.handle(event)


def lease(pool, job, index=0):
    return pool.task(job, index).attempt.ranks[0].place.leases[0]


def held(pool, job, index=0):
    return lease(pool, job, index).memory_bytes


def use(pool, sizes):
    """A reading in which every rank of each of these tasks, by job and index, uses so much."""
    processes = {}
    for (job, index), size in sizes.items():
        pool.run(job, index)
        for at, rank in enumerate(pool.task(job, index).attempt.ranks):
            ticket = pool.ticket(job, index)
            process = GpuProcess(pid=ticket * 10 + at, memory_bytes=size, user="ada", ticket=ticket, rank=at)
            processes.setdefault(rank.place.leases[0].card_uuid, []).append(process)
    cards = []
    for each in pool.hellos["n1"].reading.survey.cards:
        own = tuple(processes.get(each.uuid, ()))
        cards.append(replace(each, processes=own, used_bytes=sum(x.memory_bytes or 0 for x in own)))
    return pool.report("n1", Reading(Survey(tuple(cards))))


def finish(pool, job, index=0, peak=6 * GIB, **exit):
    use(pool, {(job, index): peak})
    pool.now += 1
    use(pool, {})
    return pool.end(job, index, **exit)


def run_out(pool, job, index=0):
    pool.run(job, index)
    pool.now += 1
    return pool.end(job, index, code=1, last_lines=OOM)


def shown(pool, job, index=None):
    task = None if index is None else pool.task(job, index)
    return share_view(pool.core.state, pool.jobs[job], task)


def taught(pool, peak=6 * GIB, **options):
    submit(pool, 1, **options)
    finish(pool, 1, peak=peak)
    return pool


def test_the_first_task_is_generous_and_the_rest_fill_the_card():
    pool = one_card()
    assert started_tasks(submit(pool, 1, array="0-19")) == [0]
    assert held(pool, 1) == GENEROUS
    assert started_tasks(finish(pool, 1)) == list(range(1, 9))
    assert shown(pool, 1, 0)["auto_share"]["reason"].endswith("no run of this program has been measured yet")
    assert shown(pool, 1, 1)["auto_share"] == {
        "program": "train.py",
        "share": "9.5 GiB",
        "reason": "learnt from 1 run, as a peak of 6 GiB and a margin",
    }


def test_what_was_learnt_outlasts_a_restart_and_is_for_one_user_and_program():
    pool = taught(pool_of(node(cards=[gib(80)] * 3)))
    pool.restart()
    pool.rejoin("n1")
    submit(pool, 2), submit(pool, 3, user="bob"), submit(pool, 4, program="other.py")
    assert [held(pool, job) for job in (2, 3, 4)] == [gib(9.5), GENEROUS, GENEROUS]


def test_waiting_jobs_are_sized_by_a_long_task_once_its_peak_is_steady():
    pool = one_card()
    submit(pool, 1), submit(pool, 2)
    for size in (mib(400), mib(400), gib(2), gib(6)):  # a bare context says nothing, nor does a rising peak
        assert not started_tasks(use(pool, {(1, 0): size}))
        pool.now += 60
    assert started_tasks(use(pool, {(1, 0): gib(6)})) == [0]
    assert held(pool, 2) == gib(9.5) and "1 unfinished run" in shown(pool, 2, 0)["auto_share"]["reason"]
    use(pool, {(1, 0): gib(10)})
    submit(pool, 3)
    assert held(pool, 3) > gib(10)


def test_a_task_that_runs_out_gets_more_three_times_and_spends_no_retry():
    pool = taught(one_card(), gib(2))
    submit(pool, 2, retries=1)
    sizes = []
    for _ in range(3):
        sizes.append(held(pool, 2))
        run_out(pool, 2)
    assert sizes[1] >= 2 * sizes[0] and sizes[2] >= 2 * sizes[1] and lease(pool, 2).kind == "whole"
    task = pool.task(2)
    assert (task.failures, task.requeues, task.from_zero) == (0, 0, False)
    assert task.attempts[0].reason == (
        "exited with status 1, out of GPU memory (CUDA out of memory. Tried to allocate 2.00 GiB); "
        "it runs again with a larger share"
    )
    run_out(pool, 2), run_out(pool, 2)
    assert pool.task(2).state == "failed" and len(pool.task(2).attempts) == 5
    assert pool.task(2).reason.endswith("80 GiB is the most that it can get")
    submit(pool, 3)
    assert held(pool, 3) == sizes[0]


def test_a_task_that_the_watchdog_stops_gets_what_it_was_seen_to_use():
    pool = taught(one_card())
    submit(pool, 2)
    use(pool, {(2, 0): gib(30)})
    pool.now += 6
    use(pool, {(2, 0): gib(30)})
    use(pool, {})
    pool.end(2, code=143)
    assert gib(31) < held(pool, 2) < gib(50) and "stayed over" in pool.task(2).attempts[0].reason


@pytest.mark.parametrize(
    ("options", "exit", "reason"),
    [
        ({}, {"last_lines": b"MemoryError"}, "exited with status 1"),
        ({}, {"last_lines": OOM, "gpu_oom": ""}, "exited with status 1"),
        ({"no_requeue": True}, {"last_lines": OOM}, "it has --no-requeue, so it gets no larger share"),
        ({"gpu": "9GB"}, {"last_lines": OOM}, "exited with status 1"),
    ],
)
def test_other_failures_are_final(options, exit, reason):
    pool = taught(one_card())
    submit(pool, 2, **options)
    finish(pool, 2, code=1, **exit)
    assert pool.task(2).state == "failed" and pool.task(2).reason.endswith(reason)


def test_a_success_that_ran_out_of_memory_is_warned_of_and_enlarges_later_tasks():
    pool = taught(one_card())
    submit(pool, 2)
    finish(pool, 2, peak=gib(1), gpu_oom="CUDA out of memory")
    assert pool.task(2).state == "succeeded" and "`set -e`" in pool.task(2).attempt.warnings["gpu_oom"]
    submit(pool, 3)
    assert held(pool, 3) >= 1.5 * held(pool, 2)


def test_a_crash_teaches_nothing_and_no_requeue_begins_with_a_whole_card():
    pool = one_card()
    submit(pool, 1)
    finish(pool, 1, peak=gib(1), code=1)
    submit(pool, 2, no_requeue=True)
    assert lease(pool, 2).kind == "whole"


def sweep_of_small_tasks(pool):
    submit(pool, 2, array="0-99")
    for index in range(40):
        finish(pool, 2, index, gib(4))


def test_one_large_task_does_not_enlarge_the_rest_even_across_a_restart():
    pool = taught(pool_of(node(cards=[gib(80)], cpus=4)), gib(4))
    sweep_of_small_tasks(pool)
    usual = held(pool, 2, 40)
    run_out(pool, 2, 40)
    assert held(pool, 2, 40) == 2 * usual and "outgrew" in shown(pool, 2, 40)["auto_share"]["reason"]
    pool.handle(events.Held(2, True))
    run_out(pool, 2, 40)
    pool.restart()
    pool.rejoin("n1", tickets=[pool.ticket(2, index) for index in (41, 42, 43)])
    pool.handle(events.Held(2, False))
    assert held(pool, 2, 40) == 4 * usual
    finish(pool, 2, 40, gib(18))
    assert held(pool, 2, 44) == usual


def test_a_large_task_that_waits_for_another_job_does_not_hold_up_its_array():
    pool = taught(pool_of(node(cards=[card(gib(8)), card(gib(80), "A100")])), gib(4))
    pool.handle(submitted(3, gpu=1, gpu_model="a100"))
    sweep_of_small_tasks(pool)
    assert started_tasks(run_out(pool, 2, 40)) == [41]
    assert 40 in started_tasks(pool.finish(3))
    assert lease(pool, 2, 40).uuid == "n1/1"


def test_the_last_share_is_a_whole_card_of_the_largest_kind():
    pool = taught(pool_of(node(cards=[card(gib(16)), card(gib(80), "A100")])), gib(1))
    submit(pool, 2)
    for _ in range(3):
        run_out(pool, 2)
    assert (lease(pool, 2).kind, held(pool, 2)) == ("whole", gib(80))


def test_mig_instances_are_met_by_size():
    sizes = {"1g.10gb": 9.5, "2g.20gb": 19.5, "4g.40gb": 39}
    instances = tuple(MigInstance(f"MIG-{name}", name, gib(size)) for name, size in sizes.items())
    pool = pool_of(node(cards=[card(gib(80), "A100", mig_mode=True, instances=instances)]))
    submit(pool, 1)
    assert lease(pool, 1).profile == "4g.40gb"
    finish(pool, 1, peak=gib(4))
    submit(pool, 2, isolated=True)
    assert lease(pool, 2).profile == "1g.10gb"
    run_out(pool, 2)
    assert lease(pool, 2).profile == "2g.20gb"


def test_instances_that_are_made_on_demand_follow_the_size_of_each_task():
    pool = CuttingPool(n1="a100-80gb+mig")
    job = pool.submit(gpu="auto", array="0-11")
    assert lease(pool, job).profile == "7g.80gb"
    pool.run(job)
    process = replace(pool.process(job, gib(4)), instance=lease(pool, job).uuid)
    pool.report("n1", Reading(Survey((replace(pool.cards["n1/0"], processes=(process,)),))))
    pool.tell("n1")
    pool.complete(job)
    assert [lease(pool, job, index).profile for index in range(1, 8)] == ["1g.10gb"] * 7
    run_out(pool, job, 1)
    pool.settle()
    while pool.core.state.jobs:
        pool.complete(job, next(iter(pool.core.state.tickets.values())).index)
    assert pool.jobs[job].succeeded == 12 and held(pool, job, 1) > gib(19)


def test_no_share_is_beyond_a_quota_even_one_that_is_set_later():
    pool = one_card()
    submit(pool, 1), submit(pool, 2)
    pool.handle(events.QuotaSet("ada", Quota("ada", millicards=250)))
    pool.finish(1)
    assert held(pool, 2) == gib(20)
    run_out(pool, 2)
    assert pool.task(2).reason.endswith("20 GiB is the most that it can get")


def test_a_gang_is_enlarged_for_any_rank_and_ranks_that_share_a_card_divide_it():
    pool = taught(pool_of(node(cards=[gib(80)] * 2)), ranks=2)
    submit(pool, 2, ranks=2)
    before = held(pool, 2)
    pool.run(2)
    pool.end(2, rank=0, code=1, last_lines=b"NCCL error: remote process exited")
    pool.end(2, rank=1, code=1, gpu_oom="CUDA out of memory")
    assert {rank.place.leases[0].memory_bytes for rank in pool.task(2).attempt.ranks} == {2 * before}
    submit(pool := one_card(), 1, ranks=4, share_cards=True)
    assert held(pool, 1) == gib(20)


def test_a_program_that_takes_its_whole_cap_is_narrowed_down_and_then_left():
    pool = one_card()
    submit(pool, 1, array="0-11", max_parallel=1)
    for index in range(12):
        while (cap := cap_bytes(held(pool, 1, index), gib(80))) < gib(9):
            run_out(pool, 1, index)
        finish(pool, 1, index, cap + mib(400))
    assert gib(9) < held(pool, 1, 11) < gib(15)
    assert sum(len(task.attempts) for task in pool.tasks.values()) == 13
    assert "takes all the memory that it is allowed" in shown(pool, 1, 11)["auto_share"]["reason"]


def test_use_that_cannot_be_attributed_stays_generous_and_says_so():
    pool = one_card()
    submit(pool, 1, array="0-1")
    for _ in range(3):
        use(pool, {(1, 0): None})
        pool.now += 60
    use(pool, {})
    pool.end(1)
    assert held(pool, 1, 1) == GENEROUS
    for index in (0, 1, None):
        assert "the driver gives no size" in shown(pool, 1, index)["auto_share"]["reason"]


def test_tasks_too_short_for_a_reading_stay_generous_and_are_prefilled():
    pool = one_card()
    submit(pool, 1, array="0-99")
    assert len(started_tasks(pool.finish(1, seconds=0.005))) > 5
    assert held(pool, 1, 1) == GENEROUS and "too short" in shown(pool, 1)["auto_share"]["reason"]


def test_an_offering_named_auto_wins_for_new_jobs():
    pool = one_card()
    submit(pool, 1)
    pool.handle(events.Offered("auto", parse_offering("auto", {"gpu": "3GB"})))
    submit(pool, 2)
    assert held(pool, 2) == gib(3) and not pool.jobs[2].spec.auto and pool.jobs[1].spec.auto


def test_update_turns_it_off_and_on():
    pool = one_card()
    pool.handle(submitted(1, gpu=1))
    submit(pool, 2), submit(pool, 3, gpu="70GB")
    pool.update(2, gpu="5GB"), pool.update(3, gpu="AUTO"), pool.update(3, cpus=2)
    with pytest.raises(BadRequest, match="--isolated needs a card in MIG mode"):
        pool.update(3, isolated=True)
    pool.finish(1)
    assert (held(pool, 2), held(pool, 3)) == (gib(5), GENEROUS) and not pool.jobs[2].spec.auto


def test_without_cards_it_is_refused_or_falls_back():
    pool = pool_of(node())
    with pytest.raises(BadRequest, match="this pool has no GPU"):
        submit(pool, 1)
    submit(pool, 1, device_policy="cuda-preferred")
    pool.finish(1)
    assert pool.task(1).state == "succeeded"


def test_the_least_recent_program_is_forgotten(monkeypatch):
    monkeypatch.setattr(gpu_peaks, "MAX_PROGRAMS", 2)
    pool = one_card()
    for job, program in enumerate("abac", start=1):
        submit(pool, job, program)
        finish(pool, job)
    assert {program.name for program in pool.programs.values()} == {"a", "c"}


@pytest.mark.parametrize(
    ("gpu", "peaks", "advice"),
    [("40GB", (3, 5), "--gpu 7GB would have done for every task, in place of 40 GiB"), ("40GB", (3, 30), "")],
)
def test_a_fixed_share_that_was_hardly_used_says_what_would_have_done(gpu, peaks, advice):
    pool = one_card()
    submit(pool, 1, gpu=gpu, array="0-1")
    for index, peak in enumerate(peaks):
        assert not shown(pool, 1)
        finish(pool, 1, index, gib(peak))
    assert shown(pool, 1).get("advice", "").partition(";")[0] == advice


def running(pool, job):
    return sorted(pool.core.state.jobs[job].live)


def test_tasks_are_sized_by_the_parameter_that_decides_even_after_a_restart():
    pool = pool_of(node(cards=[gib(80)], cpus=1))
    submit(pool, 1, grid="seed=1-3 optimizer=a,b model=s,m,l")
    for index in range(12):
        while held(pool, 1, index) < (peak := gib((2, 4, 20)[index % 3])) + GIB:
            run_out(pool, 1, index)
        if index == 11:
            pool.restart()
            pool.rejoin("n1", tickets=[pool.ticket(1, index)])
        finish(pool, 1, index, peak)
    assert shown(pool, 1, 12)["auto_share"]["reason"].startswith("by the tasks with the same model, ")
    for index, peak in ((12, 2), (13, 4), (14, 20)):
        assert gib(peak + 0.8) < held(pool, 1, index) < gib(peak * 1.2 + 1)
        finish(pool, 1, index, gib(peak))


def test_only_the_first_task_with_a_new_value_finds_that_it_needs_more():
    pool = taught(one_card(), gib(2))
    submit(pool, 2, grid="batch=8,64 seed=0-7", cpus=0.1)
    assert running(pool, 2) == [0] and "to measure task 0, the first with its" in pool.why_waiting(2)
    for _ in range(2):
        use(pool, {(2, 0): gib(2)})
        pool.now += 16
    assert running(pool, 2) == list(range(9))
    run_out(pool, 2, 8)
    assert running(pool, 2) == list(range(9))
    for _ in range(2):
        use(pool, {(2, 8): gib(6)})
        pool.now += 16
    assert held(pool, 2, 9) > gib(7)


def test_a_first_task_that_is_never_measured_or_is_cancelled_holds_nothing_up_for_long():
    pool = taught(one_card(), gib(2))
    submit(pool, 2, grid="batch=8,64 seed=0-7", cpus=0.1)
    pool.handle(events.Cancelled(2, 8, "cancelled"))
    pool.now += 121
    use(pool, {})
    assert running(pool, 2) == [index for index in range(16) if index != 8]


def test_with_no_requeue_the_first_task_with_each_value_gets_a_whole_card():
    pool = taught(pool_of(node(cards=[gib(80)] * 2)), gib(2))
    submit(pool, 2, grid="batch=8,64 seed=0-7", cpus=0.1, no_requeue=True)
    finish(pool, 2, 0, gib(2))
    assert [lease(pool, 2, index).kind for index in (0, 1, 7, 8)] == ["whole", "share", "share", "whole"]


def test_the_columns_of_a_sheet_are_factors_unless_they_cannot_predict():
    table = [line.split(b",") for line in b"model,name,lr,data s,a,1,x l,b,2,x l,c,1,x s,d,2,x".split()]
    parsed = parse_sweep([], table)
    (model,) = factors_of(parsed.sweep, parsed.tasks, parsed.rows.__getitem__)
    assert (model.name, [model.first_like(index) for index in range(4)]) == ("model", [0, 1, 1, 0])


def test_a_grid_gets_instances_that_are_made_on_demand():
    pool = CuttingPool(n1="a100-80gb+mig")
    submit(pool, 1, grid="batch=8,64 seed=0-7")
    pool.settle()
    while pool.core.state.jobs:
        pool.run(1, index := next(iter(pool.core.state.tickets.values())).index)
        uuid, ticket = lease(pool, 1, index).uuid, pool.ticket(1, index)
        process = GpuProcess(pid=9, memory_bytes=gib(4), user="ada", ticket=ticket, rank=0, instance=uuid)
        pool.report("n1", Reading(Survey((replace(pool.cards["n1/0"], processes=(process,)),))))
        pool.tell("n1")
        pool.complete(1, index)
    assert pool.jobs[1].succeeded == 16 and lease(pool, 1, 15).profile == "1g.10gb"


@pytest.mark.parametrize("grid", ["", "batch=1-2 depth=1-8"])
@pytest.mark.parametrize("seed", range(4))
def test_every_task_of_mixed_sweeps_succeeds_within_four_attempts(seed, grid):
    dice = random.Random(seed)
    pool = pool_of(node(cards=[card(gib(24)), card(gib(80), "A100")], cpus=8))
    needs = {(job, at): dice.choice([2, 2, 2, 5, 20, 75]) * GIB for job in (1, 2, 3) for at in range(16)}
    for job in (1, 2, 3):
        submit(pool, job, array="0-7", grid=grid, time=dice.choice([None, "1h"]), preemptible=job == 1)
    while pool.core.state.jobs:
        task = dice.choice(list(pool.core.state.tickets.values()))
        key = task.job, task.index
        if task.attempt.halt:
            pool.end(*key, code=143)
        elif held(pool, *key) < needs[key] + GIB:
            run_out(pool, *key)
        else:
            finish(pool, *key, needs[key])
    assert all(task.state == "succeeded" and task.enlargements <= 3 for task in pool.tasks.values())
