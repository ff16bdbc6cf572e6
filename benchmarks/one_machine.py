"""Job rate, latency and idle cost on one machine, each beside its baseline. Runs alternate; medians count.

Usage: python benchmarks/one_machine.py [rate] [warm] [cold] [idle]
"""

from __future__ import annotations

import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import psutil
from bench import BIN, chosen, cpu_percent, fresh_home, hirsel, row, seconds

TASKS = 5000


def _rate(began: float, logs: list[Path]) -> float:
    """Both are timed by their tasks' own log files, because HyperQueue's `wait` polls once a second."""
    assert len(logs) == TASKS, f"{len(logs)} logs"
    return TASKS / (max(log.stat().st_mtime for log in logs) - began)


def hirsel_rate() -> float:
    with fresh_home() as folder:
        hirsel("up", "--cpus", "2")
        began = time.time()
        hirsel("wait", hirsel("submit", "--array", f"1-{TASKS}", "true").strip())
        return _rate(began, list(folder.rglob("*.out")))


def hyperqueue_rate() -> float:
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    for descriptor in (1, 2):  # its banner and progress bars
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    with tempfile.TemporaryDirectory() as folder, LocalCluster(server_dir=folder) as cluster:
        cluster.start_worker(WorkerConfig(cores=2))
        client, warm_up, job = cluster.client(), Job(default_workdir=folder), Job(default_workdir=folder)
        warm_up.program(["true"])
        client.wait_for_jobs([client.submit(warm_up)])
        for index in range(TASKS):
            job.program(["true"], stdout=f"{folder}/{index}.out", stderr=f"{folder}/{index}.err")
        began = time.time()
        client.wait_for_jobs([client.submit(job)])
        return _rate(began, list(Path(folder).glob("*.out")))


def rate() -> None:
    ours, theirs = [], []
    for _ in range(3):
        ours.append(hirsel_rate())
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            theirs.append(apart.submit(hyperqueue_rate).result())
    ratio = median(ours) / median(theirs)
    measure = f"An array of {TASKS:,} `true` jobs, two at a time"
    row(
        measure,
        f"{median(ours):,.0f} a second ({ratio:.1f}x)",
        f"HyperQueue: {median(theirs):,.0f}",
        "2x",
        ratio >= 2,
    )


def _latency(measure: str, pairs: list[tuple[float, float]], baseline: str, most: int) -> None:
    ours, theirs = (median(column) * 1000 for column in zip(*pairs, strict=True))
    ratio = ours / theirs
    row(
        measure,
        f"{ours:.0f} ms ({ratio:.1f}x)",
        f"`{baseline}`: {theirs:.0f} ms",
        f"within {most}x",
        ratio <= most,
    )


def warm() -> None:
    with fresh_home():
        hirsel("run", "true")
        pairs = [
            (seconds(BIN / "hirsel", "run", "true"), seconds(sys.executable, "-c", "pass")) for _ in range(40)
        ]
    _latency("`hirsel run true` on a running pool", pairs, "python -c pass", 10)


def cold() -> None:
    pairs = []
    for _ in range(9):
        with fresh_home():
            ours = seconds(BIN / "hirsel", "run", "true")
        pairs.append((ours, seconds(sys.executable, "-c", "import distributed")))
    _latency("The same with no pool running", pairs, 'python -c "import distributed"', 3)


def idle() -> None:
    with fresh_home():
        hirsel("up", "--simulate", "a100-80gb:4")
        hirsel("run", "true")
        daemon = psutil.Process(json.loads(hirsel("status", "--json"))["controller"]["pid"])
        processes = [daemon, *daemon.children(recursive=True)]
        time.sleep(5)
        percent = cpu_percent(processes, 60)
        resident = sum(process.memory_info().rss for process in processes) / 2**20
    measure = f"An idle pool of 4 simulated cards, {len(processes)} processes"
    row(
        measure,
        f"{percent:.2f}% of a core, {resident:.0f} MiB",
        "",
        "under 1% and 150 MiB",
        percent < 1 and resident < 150,
    )


if __name__ == "__main__":
    for benchmark in chosen(rate, warm, cold, idle):
        benchmark()
