"""What `job_rate.py` compares the pool with. Like the pool, each gives every job two log files."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from bench import CannotRun
from pools import rate_by_logs

AT_ONCE = 2
_numbers = itertools.count()


def spawn_rate(count: int) -> float:
    """One Python thread keeps `AT_ONCE` children going, with `posix_spawn` and `wait`.

    The program's path is looked up once. Each child gets this environment, /dev/null as its input, and two
    new files as its output. Its exit status is checked, and nothing is stored.
    """
    program, env, new = shutil.which("true"), dict(os.environb), os.O_WRONLY | os.O_CREAT
    with tempfile.TemporaryDirectory(prefix="hirsel-bench-") as folder:
        began = time.time()
        for index in range(count + AT_ONCE):
            if index >= AT_ONCE and os.wait()[1]:
                raise RuntimeError("a child failed")
            if index < count:
                files = [
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_OPEN, 1, f"{folder}/{index}.out", new, 0o644),
                    (os.POSIX_SPAWN_OPEN, 2, f"{folder}/{index}.err", new, 0o644),
                ]
                os.posix_spawn(program, ["true"], env, file_actions=files)
        return rate_by_logs(began, list(Path(folder).glob("*.out")), count)


def start_ms(began: float, find_log: Callable[[], Path | None]) -> float:
    """From `began` to the time that a job of `CLOCK` printed. Nothing polls while it starts."""
    for _ in range(1000):
        time.sleep(0.03)
        if (log := find_log()) and log.exists() and (text := log.read_text()).endswith("\n"):
            return (float(text) - began) * 1000
    raise TimeoutError("the job printed nothing")


CLOCK = ["date", "+%s.%N"]
"""A file's times are too coarse for one start, since they move only with the kernel's tick."""


class HyperQueue:
    """A server with no journal and one worker, as its makers' wheel runs them: threads of the caller's.

    So its client pays for no other process, and it stores nothing.
    """

    def __init__(self, folder: str) -> None:
        from hyperqueue import LocalCluster
        from hyperqueue.cluster import WorkerConfig

        self.folder, self.cluster = Path(folder), LocalCluster(server_dir=folder)
        self.cluster.start_worker(WorkerConfig(cores=AT_ONCE))
        self.client = self.cluster.client()
        self.start_ms()  # to warm up

    def _job(self, command: list[str], folder: Path, names: range) -> object:
        from hyperqueue import Job

        job = Job(default_workdir=self.folder)
        for name in names:
            job.program(command, stdout=f"{folder}/{name}.out", stderr=f"{folder}/{name}.err")
        return job

    def _rate(self, count: int, each: int) -> float:
        """Its jobs are described before the clock starts."""
        logs = Path(tempfile.mkdtemp(dir=self.folder))
        jobs = [self._job(["true"], logs, range(first, first + each)) for first in range(0, count, each)]
        began = time.time()
        self.client.wait_for_jobs([self.client.submit(job) for job in jobs])
        return rate_by_logs(began, list(logs.glob("*.out")), count)

    def array_rate(self, count: int) -> float:
        return self._rate(count, count)

    def separate_rate(self, count: int) -> float:
        return self._rate(count, 1)

    def start_ms(self) -> float:
        name = next(_numbers)
        job = self._job(CLOCK, self.folder, range(name, name + 1))
        began = time.time()
        self.client.submit(job)
        return start_ms(began, lambda: self.folder / f"{name}.out")


_running: list[HyperQueue] = []


def _begin(folder: str) -> None:
    for descriptor in (1, 2):  # its banner and progress bars
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    _running.append(HyperQueue(folder))


def _call(method: Callable[..., float], *values: int) -> float:
    return method(_running[0], *values)


def _end() -> None:
    _running.pop().cluster.stop()


@contextlib.contextmanager
def hyperqueue() -> Iterator[Callable[..., float]]:
    """Gives a way to call methods of a `HyperQueue` that has a process to itself."""
    if not importlib.util.find_spec("hyperqueue"):
        raise CannotRun("needs HyperQueue: `pip install 'hirsel[bench]'`")
    with (
        tempfile.TemporaryDirectory(prefix="hirsel-bench-") as folder,
        ProcessPoolExecutor(1, get_context("fork")) as apart,
    ):
        apart.submit(_begin, folder).result()
        try:
            yield lambda method, *values: apart.submit(_call, method, *values).result()
        finally:
            apart.submit(_end).result()
