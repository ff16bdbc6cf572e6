"""Which job is stopped, when a node counts as short, and what a job is told."""

import time
from types import SimpleNamespace

import pytest

from hirsel.model import messages as m
from hirsel.model.records import Attempt, Exit, NodeInfo, Placement, Rank
from hirsel.model.units import GIB, MIB
from hirsel.node.usage import meter
from hirsel.node.usage.headroom import HeadroomReader
from hirsel.node.usage.policy import Headroom, JobRam, to_stop
from hirsel.node.usage.shared_pages import RankPages, Resident
from hirsel.node.usage.watchdog import Watchdog
from hirsel.scheduling.lifecycle.exit_status import judge

JOBS = [JobRam(1, 90, 100, 0), JobRam(2, 50, 40, 10), JobRam(3, 30, 0, 30), JobRam(4, 1, 0, 1)]


@pytest.mark.parametrize(
    ("missing", "least", "stopped"),
    [(-5, 0, []), (0, 0, []), (1, 0, [3]), (30, 0, [3]), (31, 0, [3, 2]), (42, 0, []), (1, 42, [])],
)
def test_the_furthest_over_go_first_and_only_as_many_as_help(missing, least, stopped):
    assert [job.ticket for job in to_stop(JOBS, missing, least)] == stopped


@pytest.mark.parametrize(("total", "reserve"), [(512, 64), (4096, 256), (20480, 1024), (2**20, 2048)])
def test_the_reserve(total, reserve):
    assert Headroom(0, total * MIB).reserve == reserve * MIB


ARC = f"13 1 0x01\nname type data\nc_min    4    {GIB}\nsize    4    {4 * GIB}\nl2_size    4    9\n"
V2 = {"cg/a/memory.max": 2 * GIB, "cg/a/memory.current": 2 * GIB, "cg/a/b/memory.max": "max"}
V2 |= {"cg/a/memory.stat": f"anon 5\ninactive_file {GIB}\nactive_file 7\n"}
V1 = {"cg/memory/c/memory.limit_in_bytes": GIB, "cg/memory/c/memory.usage_in_bytes": GIB}
V1 |= {"cg/memory/c/memory.stat": "inactive_file 1\ntotal_inactive_file 9\n"}


@pytest.mark.parametrize(
    ("swap", "files", "free", "total"),
    [
        (0, {}, 8 * GIB, 16 * GIB),
        (1, {}, 9 * GIB, 16 * GIB),
        (0, {"proc/spl/kstat/zfs/arcstats": ARC}, 11 * GIB, 16 * GIB),
        (0, V2, GIB + 7, 2 * GIB),
        (1, V2, 2 * GIB + 7, 2 * GIB),
        (1, V2 | {"cg/a/memory.swap.max": 0}, GIB + 7, 2 * GIB),
        (0, V1, 9, GIB),
        (1, V1 | {"cg/memory/c/memory.memsw.limit_in_bytes": GIB}, 9, GIB),
    ],
)
def test_the_tightest_limit_counts_and_caches_and_swap_are_free(tmp_path, swap, files, free, total):
    meminfo = f"MemTotal: {16 << 20} kB\nMemFree: 1 kB\nMemAvailable: {8 << 20} kB\nSwapFree: {swap << 20} kB"
    for name, text in (files | {"proc/meminfo": meminfo, "proc/self/cgroup": "4:memory:/c\n0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    assert HeadroomReader(f"{tmp_path}/proc", f"{tmp_path}/cg").read() == (free, total)


def test_between_readings_of_shares_a_fork_adds_nothing_and_growth_does():
    pages, seen = RankPages(), []
    for sizes in ([100], [100, 100, 100], [100, 100, 300], [100]):
        pages.update({pid: Resident(size, 0, 0) for pid, size in enumerate(sizes)})
        seen.append(pages.ram)

    assert seen == [100, 100, 300, 100]


@pytest.mark.parametrize(
    ("fields", "asked", "kind", "reason"),
    [
        (
            {"code": 137, "signal": 9, "at_memory_max": True},
            GIB,
            "stopped",
            "was killed by the kernel, because it was out of memory at its --mem: "
            "its peak was 1 GiB, and it asked for 1 GiB of RAM",
        ),
        (
            {"code": 1},
            0,
            "failed",
            "exited with status 1 after the kernel killed one of its processes, because node n ran out of "
            "memory: its peak was 1 GiB, and it has no --mem",
        ),
        ({"code": 0}, 0, "succeeded", None),
    ],
)
def test_a_job_that_the_kernel_killed_says_so(fields, asked, kind, reason):
    exit = Exit(at=1, oom_kills=1, peak_ram_bytes=GIB, **fields)
    ranks = [Rank(place=Placement("n", 1000, asked), keeper="k", exit=exit)]

    assert judge(Attempt(number=1, ticket=1, grant=1, ranks=ranks), str)[:2] == (kind, reason)


def test_without_a_cgroup_sigkill_is_the_kernels_only_if_its_count_has_just_risen(monkeypatch):
    kernel = SimpleNamespace(kills=7)
    monkeypatch.setattr(HeadroomReader, "oom_kills", lambda _: kernel.kills)
    watchdog = Watchdog(NodeInfo(id="n", name="n", millicpus=1000, memory_bytes=GIB), None, 2)

    def blamed(code=137, ago=0):
        return watchdog.note([m.Ended(1, 0, Exit(at=time.time() - ago, code=code))])[0].exit.oom_kills

    assert not blamed()
    kernel.kills += 1
    assert blamed() and not blamed(code=1) and not blamed(ago=3600)


def test_a_reading_that_is_held_up_does_not_make_one_busy_process_use_more_than_a_cpu(monkeypatch):
    now, delays = 1.0, iter([0.0, 0.5, 0.0, 0.0])
    rank = meter.Metered(SimpleNamespace(ticket=1, rank=0, cgroup=None, began=now, memory_bytes=0))

    def read(*_):
        nonlocal now
        busy = SimpleNamespace(cpu_seconds=now - rank.rank.began, resident=None)
        now += next(delays)
        return {rank.key: {7: busy}}

    monkeypatch.setattr(meter, "clock", lambda: now)
    monkeypatch.setattr(meter.ProcessTable, "read", read)
    rates = []
    for _ in range(4):
        now += 0.5
        meter.Meter().read([rank])
        rates.append(rank.millicpus)

    assert rates == [1000, 500, 1000, 1000]
