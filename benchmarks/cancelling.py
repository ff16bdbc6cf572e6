"""The keeper's CPU time to cancel an array whose tasks all run, beside its CPU time to start them."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

import psutil
from bench import compare, interleave, main, size, within
from pools import client, fresh_home, hirsel

from hirsel.home.files import lock_holder
from hirsel.home.layout import Home

TASKS = size(500, 20)


def start_and_cancel(*command: str) -> tuple[float, float]:
    """Return the milliseconds of CPU that a new pool's keeper spends on each."""
    with fresh_home() as folder:
        hirsel("up", "--cpus", str(TASKS))
        hirsel("run", "true")
        keeper = psutil.Process(lock_holder(Home(str(folder / "home")).keeper_lock))

        def used() -> float:
            return int(Path(f"/proc/{keeper.pid}/schedstat").read_text().split()[0]) / 1e6

        with client(folder) as pool:
            idle = used()
            job = pool.submit(list(command), array=range(TASKS))
            wait_until(lambda: sum(x.name() == "sleep" for x in keeper.children(recursive=True)) == TASKS)
            started = used()
            job.cancel()
            assert job.wait().state == "cancelled" and not keeper.children()
            return started - idle, used() - started


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the tasks did not all start"
        time.sleep(0.3)


def cancel() -> None:
    plain, shell = interleave(
        2, lambda: start_and_cancel("sleep", "600"), lambda: start_and_cancel("sh", "-c", "sleep 600; true")
    )
    rows = {
        f"Keeper CPU to cancel {TASKS} running tasks": plain,
        f"Keeper CPU to cancel {TASKS} shells that each have a child": shell,
    }
    for measure, rounds in rows.items():
        starting, cancelling = zip(*rounds, strict=True)
        compare(measure, cancelling, "To start them", starting, " ms", within(3))


if __name__ == "__main__":
    main(cancel)
