"""What `job_rate.py` compares the pool with. Each gives every job two log files before it starts."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from bench import CannotRun
from pools import rate_by_logs

AT_ONCE = 2
CLOCK = ["date", "+%s.%N"]
"""A file's times are too coarse for one start, since they move only with the kernel's tick."""
_SERVER = """
import sys
sys.path.insert(0, sys.argv[1])
import hyperqueue
cluster = hyperqueue.cluster_start(sys.argv[2])
cluster.add_worker(int(sys.argv[3]))
print("\\nready", flush=True)
sys.stdin.read()
cluster.stop()
"""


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


class HyperQueue:
    """Its Python API, on the server that keeps its files in `folder`."""

    def __init__(self, folder: str) -> None:
        from hyperqueue import Client

        self.folder, self.client, self._names = Path(folder), Client(folder), itertools.count()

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
        submitted = [self.client.submit(job) for job in jobs]
        with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
            self.client.wait_for_jobs(submitted)
        return rate_by_logs(began, list(logs.glob("*.out")), count)

    def array_rate(self, count: int) -> float:
        return self._rate(count, count)

    def separate_rate(self, count: int) -> float:
        return self._rate(count, 1)

    def start_ms(self) -> float:
        name = next(self._names)
        job = self._job(CLOCK, self.folder, range(name, name + 1))
        began = time.time()
        self.client.submit(job)
        return start_ms(began, lambda: self.folder / f"{name}.out")


@contextlib.contextmanager
def hyperqueue() -> Iterator[HyperQueue]:
    """A warm server with no journal, and one worker, from its makers' wheel.

    The worker forks for every task, so a large process slows it. To come near to the stand-alone binary, the
    wheel's compiled part runs alone, in a Python that loads nothing else, and the client is apart from it.
    """
    if not (package := importlib.util.find_spec("hyperqueue")):
        raise CannotRun("needs HyperQueue: `pip install '.[bench]'`")
    with tempfile.TemporaryDirectory(prefix="hirsel-bench-") as folder:
        command = [sys.executable, "-S", "-c", _SERVER, Path(package.origin).parent, folder, str(AT_ONCE)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, text=True, **pipes) as server:
            if "ready\n" not in server.stdout:
                raise RuntimeError("HyperQueue's server did not start")
            peer = HyperQueue(folder)
            peer.start_ms()
            try:
                yield peer
            finally:
                server.communicate()
