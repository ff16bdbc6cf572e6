"""What a huge array costs to accept, and what a long history costs afterwards."""

from __future__ import annotations

import functools
import re
import time
from pathlib import Path
from statistics import median

from bench import compare, interleave, main, milliseconds, size, within
from pools import array_rate, client, controller, fresh_home, hirsel, separate_rate
from stores import copy_last_job

from hirsel import Pool

FEW, MANY = 1_000, 1_000_000
HISTORY, TASKS, JOBS = size((100_000, 1000, 200), (2000, 100, 20))


def _accept_ms(pool: Pool, tasks: int) -> float:
    """Until the array is stored. It is then seen to run, and cancelled."""
    began = time.perf_counter()
    job = pool.submit(["sleep", "1d"], array=range(tasks))
    took = time.perf_counter() - began
    while job.show().state != "running":
        assert time.perf_counter() < began + 60, "the array did not start"
        time.sleep(0.01)
    job.cancel(grace=0)
    assert job.wait()["tasks"]["cancelled"] == tasks
    return took * 1000


def _accept(tasks: int) -> tuple[float, float]:
    """In a new pool, the median milliseconds for a few such arrays, and then the controller's peak MiB."""
    with fresh_home() as folder:
        hirsel("up", "--cpus", "2")
        with client(folder) as pool:
            took = median(_accept_ms(pool, tasks) for _ in range(size(15, 3)))
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{controller().pid}/status").read_text())
    return took, int(peak[1]) / 1024


def million() -> None:
    (many_ms, many_mib), (few_ms, few_mib) = (
        zip(*side, strict=True) for side in interleave(3, lambda: _accept(MANY), lambda: _accept(FEW))
    )
    peer = f"One of {FEW:,}"
    compare(f"Accepting an array of {MANY:,}", many_ms, peer, few_ms, " ms", within(2))
    compare(
        f"The controller's peak memory with an array of {MANY:,}", many_mib, peer, few_mib, " MiB", within(2)
    )


def _round(folder: Path) -> tuple[float, float, float, float]:
    command = functools.partial(hirsel, folder=folder)
    start = milliseconds(lambda: command("up", "--cpus", "2"))
    command("run", "true")
    listing = sum(milliseconds(lambda: command("jobs")) for _ in range(3)) / 3
    figures = start, listing, 1000 / array_rate(folder, TASKS), 1000 / separate_rate(folder, JOBS)
    command("down")
    return figures


def history() -> None:
    """The history is of separate jobs: one that really ran, and copies of its rows (see `stores.py`).

    Only one of the two pools is up at a time. Rates are given as the time a job takes, for one kind of ratio.
    """
    with fresh_home() as old, fresh_home() as new:
        for folder in (old, new):
            hirsel("wait", hirsel("submit", "true", folder=folder).strip(), folder=folder)
            hirsel("down", folder=folder)
        copy_last_job(old, HISTORY)
        ours, theirs = interleave(3, lambda: _round(old), lambda: _round(new))
        hirsel("up", folder=old)
        with client(old) as pool:
            kept = [pool.job(id).show() for id in (2, HISTORY)]
        assert [(job.id, job.state) for job in kept] == [("2", "succeeded"), (str(HISTORY), "succeeded")]
    measures = (
        "`hirsel up`",
        "`hirsel jobs`",
        f"each job of an array of {TASKS:,}",
        f"each of {JOBS} separate jobs",
    )
    for measure, after, before in zip(
        measures, zip(*ours, strict=True), zip(*theirs, strict=True), strict=True
    ):
        compare(
            f"After {HISTORY:,} finished jobs: {measure}", after, "A new pool", before, " ms", within(1.5)
        )


if __name__ == "__main__":
    main(million, history)
