"""A full pool of 1,000 nodes of 8 cards, beside one that has a fifth of its nodes and jobs.

It needs 7 GiB of RAM. A tenth of each pool's nodes have real agents, and the rest have stand-ins (see
`stand_ins.py`). The jobs fill the stand-ins' cards, and the rest of them wait. The real agents' cards are of
another model, and stay free for the jobs whose start is timed.
"""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import stand_ins
from bench import compare, interleave, limit, main, size, within
from pools import (
    BIN,
    client,
    command_ms,
    controller,
    cpu_percent,
    fresh_home,
    hirsel,
    join_nodes,
    printed_time,
)
from stores import copy_jobs

NODES, JOBS, REQUESTS = size((1_000, 50_000, 1_000), (25, 1_250, 50))
REAL_AGENTS = size(100, 5)
"""Each takes 40 MiB with its keeper and probe, so both pools together fit on a machine with 8 GiB."""
SMALLER = 5
"""The baseline has this many times fewer nodes, real agents and jobs, and the same requests."""
_HEAD = "--name", "head", "--simulate", f"{stand_ins.MODEL}:8", "--cpus", "128", "--mem", "1024GiB"


def requests() -> list[dict[str, object]]:
    """Six in ten ask for a share, three for whole cards, and one is a gang. Most have a time limit."""
    dice, found = random.Random(0), {}
    while len(found) < REQUESTS:
        (gpu, ranks), *_ = dice.choices(
            [(f"{dice.randint(4, 60)}GB", 1), (dice.choice((1, 2, 4, 8)), 1), (1, dice.choice((2, 4, 8)))],
            weights=(6, 3, 1),
        )
        request = {
            "gpu": gpu,
            "ranks": ranks,
            "cpus": dice.randint(1, 8),
            "mem": f"{4 * dice.randint(1, 16)}GB",
        }
        found[str(request)] = request | {"time": dice.choice(("4h", "12h", "2d", None))}
    return list(found.values())


@contextlib.contextmanager
def full_pool(nodes: int, real: int, jobs: int) -> Iterator[Path]:
    """One job of each request is submitted, and the rest are copies of their rows (see `stores.py`)."""
    with fresh_home() as folder:
        hirsel("up", *_HEAD)
        hirsel("node", "drain", "head")  # it is there so that the requests are accepted
        with client(folder) as pool:
            for request in requests():
                pool.submit(["sleep", "1d"], env={}, gpu_model=stand_ins.MODEL, **request)
        hirsel("down", "--keep-jobs")
        copy_jobs(folder, REQUESTS, jobs)
        hirsel("up", "--listen", "127.0.0.1:0", *_HEAD)
        with join_nodes(folder, real, nodes - real):
            with client(folder) as pool:
                while (totals := pool.request("GET", "/v1/overview", {"limit": 0})["totals"])[
                    "used_bytes"
                ] < 0.74 * totals["leased_bytes"]:
                    time.sleep(1)  # until the readings show every rank
                assert sum(pool.status()["tasks"].values()) == jobs
            assert totals["leased_bytes"] > 0.75 * totals["memory_bytes"] * (nodes - real) / nodes
            yield folder


def _status_ms(folder: Path) -> float:
    return command_ms("env", f"HIRSEL_HOME={folder}/home", BIN / "hirsel", "status")


def _start_ms(folder: Path) -> float:
    """The median of several jobs that each take a card of a real agent, by the job's own clock."""
    times = []
    with client(folder) as pool:
        for _ in range(size(9, 2)):
            began = time.time()
            job = pool.submit(["date", "+%s.%N"], gpu=1, gpu_model="a100")
            times.append((printed_time(job) - began) * 1000)
            time.sleep(0.1)  # so that the pass for its end does not hold up the next
    return median(times)


def full() -> None:
    with (
        full_pool(NODES // SMALLER, REAL_AGENTS // SMALLER, JOBS // SMALLER) as small,
        full_pool(NODES, REAL_AGENTS, JOBS) as large,
    ):
        pool, baseline = f"{NODES:,} full nodes and {JOBS:,} jobs", f"With {NODES // SMALLER:,} nodes"
        percent = cpu_percent([controller(large)], size(20, 2))
        limit(f"The controller of {pool}, while no job starts or ends", [percent], "% of a core", 50)
        for measure, timed in (("`hirsel status`", _status_ms), ("Submit to start", _start_ms)):
            ours, theirs = interleave(5, partial(timed, large), partial(timed, small))
            compare(f"{measure} with {pool}", ours, baseline, theirs, " ms", within(3))


if __name__ == "__main__":
    main(full)
