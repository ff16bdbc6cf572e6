"""Small calls through `pool.executor()`, beside Dask's `LocalCluster` and submitit.

Each side has two warm workers of one thread. submitit keeps no workers: its local executor starts a process
for every call, so it is timed on fewer calls, two at a time, and scaled up.
"""

from __future__ import annotations

import operator
import os
import time
from concurrent.futures import Executor
from importlib.util import find_spec

from bench import NO_TARGET, CannotRun, compare, interleave, main, milliseconds, size, within
from distributed import Client, LocalCluster
from pools import client, fresh_home, hirsel

CALLS, WORKERS = size(1000, 40), 2
SUBMITIT_CALLS = size(40, 2)
EXPECTED = [-number for number in range(CALLS)]


def _checked(action) -> float:
    results = []
    took = milliseconds(lambda: results.extend(action()))
    assert results == EXPECTED
    return took


def _warm(executor: Executor) -> None:
    while len(set(executor.map(lambda _: (time.sleep(0.2), os.getpid()), range(WORKERS)))) < WORKERS:
        pass


def small_calls() -> None:
    with fresh_home() as folder:
        hirsel("up", "--cpus", str(WORKERS))
        with (
            LocalCluster(n_workers=WORKERS, threads_per_worker=1, dashboard_address="127.0.0.1:0") as cluster,
            Client(cluster) as dask,
            client(folder) as pool,
            pool.executor(max_workers=WORKERS, idle_timeout="1h") as executor,
        ):
            _warm(executor)

            def submitted(to: Executor):
                return [future.result() for future in [to.submit(operator.neg, n) for n in range(CALLS)]]

            maps, their_maps, submits, their_submits = interleave(
                5,
                lambda: _checked(lambda: executor.map(operator.neg, range(CALLS))),
                lambda: _checked(lambda: dask.gather(dask.map(operator.neg, range(CALLS), pure=False))),
                lambda: _checked(lambda: submitted(executor)),
                lambda: _checked(lambda: submitted(dask.get_executor(pure=False))),
            )
        measure = f"{CALLS:,} small calls through the executor"
        compare(f"{measure}, by `map`", maps, "LocalCluster's `map`", their_maps, " ms", within(1.3))
        compare(f"{measure}, by `submit`", submits, "Its executor", their_submits, " ms", within(1.3))
        if not find_spec("submitit"):
            raise CannotRun("the row for submitit needs `pip install submitit`")
        scaled = [_submitit(folder) * CALLS / SUBMITIT_CALLS] * len(maps)
        compare(
            f"{measure}, by `map`", maps, f"submitit, from {SUBMITIT_CALLS} calls", scaled, " ms", NO_TARGET
        )


def _submitit(folder) -> float:
    import submitit

    executor = submitit.LocalExecutor(folder / "submitit")

    def run() -> None:
        for first in range(0, SUBMITIT_CALLS, WORKERS):
            jobs = executor.map_array(operator.neg, range(first, first + WORKERS))
            while not all(job.done() for job in jobs):  # its own waiting looks once a second
                time.sleep(0.005)
            assert [job.result() for job in jobs] == EXPECTED[first : first + WORKERS]

    return milliseconds(run)


if __name__ == "__main__":
    main(small_calls)
