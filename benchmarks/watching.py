"""The CPU that a node spends on watching its running jobs' RAM, CPU use and processes."""

from __future__ import annotations

import time

import psutil
from bench import limit, main, size
from pools import client, controller, cpu_percent, fresh_home, hirsel

from hirsel.home.files import lock_holder
from hirsel.home.layout import Home

JOBS = size(500, 20)
SPAN = size(8.0, 2.0)


def cost(processes: int, *command: str) -> list[float]:
    """Return the percent of a core that the daemon and the keeper take in all, while the jobs run."""
    with fresh_home() as folder:
        hirsel("up", "--cpus", str(JOBS))
        with client(folder) as pool:
            for _ in range(JOBS):
                pool.submit(list(command), mem="10MB")
            deadline = time.monotonic() + 120
            while sum(job["processes"] >= processes for job in pool.status()["nodes"][0]["jobs"]) < JOBS:
                assert time.monotonic() < deadline, "not every job was measured"
                time.sleep(1)
        keeper = psutil.Process(lock_holder(Home(str(folder / "home")).keeper_lock))
        both = [controller(), keeper]
        return [cpu_percent(both, SPAN) for _ in range(size(2, 1))]


def watch() -> None:
    limit(f"Daemon and keeper, watching {JOBS} running jobs", cost(1, "sleep", "600"), "% of a core", 2)
    changing = cost(2, "sh", "-c", "while :; do sleep 4; done")
    limit(
        f"Daemon and keeper, watching {JOBS} shells that start a child every 4 s", changing, "% of a core", 2
    )


if __name__ == "__main__":
    main(watch)
