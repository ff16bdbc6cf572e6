"""Throw-away pools for the benchmarks, and the ways to time them."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from unittest import mock

import psutil
from bench import CannotRun, milliseconds

from hirsel import Job, JobInfo, Pool, connect

BIN = Path(sys.executable).parent
_MIB_A_NODE = 40


def hirsel(*words: str, folder: Path | None = None) -> str:
    """Run the command on the pool in `folder`, by default that of the innermost `fresh_home`."""
    env = os.environ | {"HIRSEL_HOME": str(folder / "home")} if folder else None
    return subprocess.run(
        [BIN / "hirsel", *words],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=True,
        env=env,
    ).stdout


def client(folder: Path) -> Pool:
    return connect(folder / "home", start=False)


@contextlib.contextmanager
def fresh_home() -> Iterator[Path]:
    """A folder with a `home` that no config of the user's reaches. Its pool is brought down afterwards."""
    with tempfile.TemporaryDirectory(prefix="hirsel-bench-") as folder, mock.patch.dict(os.environ):
        os.environ.pop("HIRSEL_POOL", None)
        os.environ.update(HIRSEL_HOME=f"{folder}/home", XDG_CONFIG_HOME=folder)
        try:
            yield Path(folder)
        finally:
            hirsel("down", "--force", "--grace", "0")


@contextlib.contextmanager
def joined_nodes(count: int, *options: str) -> Iterator[Path]:
    """A `fresh_home` whose pool is up, with those options of `hirsel up` and `count` more real nodes."""
    with fresh_home() as folder:
        hirsel("up", "--listen", "127.0.0.1:0", *options)
        with join_nodes(folder, count):
            yield folder


@contextlib.contextmanager
def join_nodes(folder: Path, real: int, stand_ins: int = 0) -> Iterator[None]:
    """Join nodes of 8 simulated cards to the pool in `folder`, over TLS on loopback.

    See `many_nodes.py` for the real ones, and `stand_ins.py`. It is an error if one is ever lost. The pool
    is brought down afterwards.
    """
    if psutil.virtual_memory().available < (mib := real * _MIB_A_NODE + stand_ins) * 2**20:
        raise CannotRun(f"{real + stand_ins} nodes need {mib / 1024:.0f} GiB of free memory")
    log = next(folder.glob("home/hosts/*/hirsel.log"))
    left = log.read_text().count(" left")
    with contextlib.ExitStack() as stack:
        farms = [
            stack.enter_context(_farm(script, folder, count))
            for script, count in (("many_nodes.py", real), ("stand_ins.py", stand_ins))
            if count
        ]
        # The pool goes down while the nodes can still be told, since a keeper with a rank outlives its agent.
        stack.callback(hirsel, "down", "--force", "--grace", "0", folder=folder)
        assert all(farm.stdout.readline() == "joined\n" for farm in farms), "the nodes did not join"
        yield
        nodes = json.loads(hirsel("status", "--json", folder=folder))["nodes"]
        assert sum(node["state"] == "up" and len(node["gpus"]) == 8 for node in nodes) >= real + stand_ins
        assert log.read_text().count(" left") == left, "a node was lost"


@contextlib.contextmanager
def _farm(script: str, folder: Path, count: int) -> Iterator[subprocess.Popen[str]]:
    """It stops when its input is closed, and has its own session so that no Ctrl-C comes first."""
    invitation = hirsel("invite", folder=folder).strip()
    command = [sys.executable, Path(__file__).with_name(script), folder, str(count)]
    farm = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    try:
        print(invitation, file=farm.stdin, flush=True)
        yield farm
    finally:
        farm.communicate()


def controller(folder: Path | None = None) -> psutil.Process:
    return psutil.Process(json.loads(hirsel("status", "--json", folder=folder))["controller"]["pid"])


def rate_by_logs(began: float, logs: list[Path], count: int) -> float:
    """Jobs a second, from `began` until the last log file was made. No runner's way of waiting counts."""
    assert len(logs) == count, f"{len(logs)} logs of {count} jobs"
    return count / (max(log.stat().st_mtime for log in logs) - began)


def rate_by_ends(began: float, ended: Sequence[JobInfo], count: int) -> float:
    """Jobs a second, from `began` until the last one exited, as its keeper saw it."""
    assert all(job.state == "succeeded" for job in ended)
    return count / (max(job.ended_at for job in ended) - began)


def array_rate(folder: Path, tasks: int, command: Sequence[str] = ("true",)) -> float:
    """Jobs a second of an array, from its submission to the running pool in `folder`."""
    with client(folder) as pool:
        began = time.time()
        return rate_by_ends(began, [pool.submit(list(command), array=range(tasks)).wait()], tasks)


def separate_rate(folder: Path, count: int) -> float:
    """The same for separate jobs, submitted one after another by one thread."""
    with client(folder) as pool:
        began = time.time()
        return rate_by_ends(began, pool.wait([pool.submit(["true"]) for _ in range(count)]), count)


def printed_time(job: Job) -> float:
    """The time that a job of `date +%s.%N` printed. Nothing polls while it starts."""
    time.sleep(0.03)
    assert job.wait().state == "succeeded"
    return float(job.logs())


def command_ms(*command: str | Path) -> float:
    return milliseconds(
        lambda: subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    )


def cpu_percent(processes: Iterable[psutil.Process], span: float) -> float:
    """Of one core, from the scheduler's own count of nanoseconds."""
    processes = list(processes)

    def used() -> int:
        threads = (path for process in processes for path in Path(f"/proc/{process.pid}/task").iterdir())
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads)

    before, began = used(), time.perf_counter()
    time.sleep(span)
    return (used() - before) / 1e7 / (time.perf_counter() - began)
