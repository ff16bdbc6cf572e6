"""What one task costs the controller in an array with many scattered indices, against one with few.

The figure is the controller's CPU time while a steady stream of tasks ends. It leaves out the submission,
which reads every index once.
"""

from __future__ import annotations

import contextlib
import sqlite3
import time
from itertools import accumulate, cycle, islice
from pathlib import Path

from bench import compare, interleave, main, size, within
from pools import client, controller, fresh_home, hirsel

from hirsel.home.layout import Home

MANY, FEW, TASKS = size(90_000, 2_000), 1_000, size(600, 50)


def wait_for_tasks(folder: Path, job: str, least: int) -> int:
    """Return how many tasks have succeeded. It reads the store, so that the controller is asked nothing."""
    query = "SELECT count(*) FROM tasks WHERE job = ? AND state = 'succeeded'"
    with contextlib.closing(sqlite3.connect(Home(folder / "home").store)) as sql:
        while (done := sql.execute(query, (int(job),)).fetchone()[0]) < least:
            time.sleep(0.01)
    return done


def cpu_ms_a_task(folder: Path, indices: int) -> float:
    scattered = ",".join(map(str, islice(accumulate(cycle((2, 3))), indices)))
    clock = Path(f"/proc/{controller().pid}/schedstat")
    with client(folder) as pool:
        job = pool.submit(["true"], array=scattered)
        first, began = wait_for_tasks(folder, job.id, 20), int(clock.read_text().split()[0])
        last, ended = wait_for_tasks(folder, job.id, first + TASKS), int(clock.read_text().split()[0])
        job.cancel()
        job.wait()
    return (ended - began) / 1e6 / (last - first)


def task() -> None:
    with fresh_home() as folder:
        hirsel("up", "--cpus", "2")
        many, few = interleave(3, lambda: cpu_ms_a_task(folder, MANY), lambda: cpu_ms_a_task(folder, FEW))
    measure = f"Controller CPU for a task of an array with {MANY:,} scattered indices"
    compare(measure, many, f"With {FEW:,}", few, " ms", within(2))


if __name__ == "__main__":
    main(task)
