"""What the benchmarks share: throw-away pools, timing, and the table of results."""

from __future__ import annotations

import contextlib
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
Benchmark = Callable[..., None]


def hirsel(*words: str) -> str:
    command = [BIN / "hirsel", *words]
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
    ).stdout


@contextlib.contextmanager
def fresh_home() -> Iterator[Path]:
    """A home that no config of the user's reaches. Its pool is brought down afterwards."""
    with tempfile.TemporaryDirectory(prefix="hirsel-bench-") as folder:
        os.environ.pop("HIRSEL_POOL", None)
        os.environ.update(HIRSEL_HOME=f"{folder}/home", XDG_CONFIG_HOME=folder)
        try:
            yield Path(folder)
        finally:
            hirsel("down", "--force", "--grace", "0")


def seconds(*command: str | Path) -> float:
    began = time.perf_counter()
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return time.perf_counter() - began


def cpu_percent(processes: Iterable[psutil.Process], span: float) -> float:
    """Of one core, from the scheduler's own count of nanoseconds."""
    processes = list(processes)

    def used() -> int:
        threads = (path for process in processes for path in Path(f"/proc/{process.pid}/task").iterdir())
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads)

    before, began = used(), time.perf_counter()
    time.sleep(span)
    return (used() - before) / 1e7 / (time.perf_counter() - began)


def chosen(*benchmarks: Benchmark) -> list[Benchmark]:
    """Begin the table, and return those that the command line names, or else all."""
    cores = len(os.sched_getaffinity(0))
    print(f"{platform.machine()}, {cores} cores, Python {platform.python_version()}\n")
    print("| Measure | Hirsel | Baseline | Target | Met |\n|---|---|---|---|---|")
    return [each for each in benchmarks if each.__name__ in sys.argv[1:] or not sys.argv[1:]]


def row(measure: str, ours: str, baseline: str, target: str, met: bool) -> None:
    print(f"| {measure} | {ours} | {baseline} | {target} | {'yes' if met else 'NO'} |", flush=True)
