"""Hirsel's `sbatch` and `squeue` beside Slurm's own. It starts the tests' Slurm, which needs root.

Both have the same three nodes with 8 CPUs in all. Slurm is set to schedule without delay, and its commands
pay about a millisecond or two more, to enter their test host.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from bench import (
    NO_TARGET,
    at_least,
    compare,
    faster,
    interleave,
    main,
    milliseconds,
    size,
    within,
)
from job_rate_peers import CLOCK, start_ms
from pools import BIN, command_ms, fresh_home, hirsel
from slurm_rig import running_slurm

TASKS, JOBS = size((1000, 10_000), (12, 50))
CPUS = {"small": 2, "large": 4, "spare": 2}
Run = Callable[..., str]
"""This runs one of the commands, and returns its output."""


@contextlib.contextmanager
def _slurm() -> Iterator[Run]:
    with running_slurm() as (_, slurm):
        yield slurm.run


@contextlib.contextmanager
def _pool() -> Iterator[tuple[Path, Run]]:
    """A pool, and the commands that `hirsel slurm install` writes."""
    with fresh_home() as folder, contextlib.chdir(folder), contextlib.ExitStack() as nodes:
        hirsel("slurm", "install", str(folder / "bin"))
        (first, cpus), *others = CPUS.items()
        hirsel("up", "--listen", "127.0.0.1:0", "--name", first, "--cpus", str(cpus))
        for name, cpus in others:
            hirsel(
                "join",
                hirsel("invite").split()[-1],
                "--name",
                name,
                "--cpus",
                str(cpus),
                folder=folder / name,
            )
            nodes.callback(hirsel, "down", "--force", "--grace", "0", folder=folder / name)

        def run(name: str, *words: str) -> str:
            return subprocess.check_output([folder / "bin" / name, *words], text=True).strip()

        yield folder, run


def _script(folder: Path) -> str:
    (script := folder / "clock.sh").write_text(f"#!/bin/sh\n{' '.join(CLOCK)}\n")
    return str(script)


def _until_idle(run: Run) -> None:
    while run("squeue", "--noheader"):
        time.sleep(1)


def _start_ms(run: Run, folder: Path) -> float:
    script, output = _script(folder), Path(tempfile.mkdtemp(dir=folder), "out")
    _until_idle(run)
    time.sleep(int.from_bytes(os.urandom(1)) / 256)  # so that no round keeps step with a scheduler's timer
    began = time.time()
    run("sbatch", f"--output={output}", script)
    return start_ms(began, lambda: output)


def start() -> None:
    with _slurm() as slurm, _pool() as (folder, pool):
        ours, theirs = interleave(15, partial(_start_ms, pool, folder), partial(_start_ms, slurm, folder))
    compare("From `sbatch` until the script runs, on an idle pool", ours, "Slurm", theirs, " ms", faster(1))


def _array_rate(run: Run, folder: Path) -> float:
    """Scripts a second, until the time that the last of them printed."""
    script, logs = _script(folder), Path(tempfile.mkdtemp(dir=folder))
    began = time.time()
    run("sbatch", f"--array=1-{TASKS}", f"--output={logs}/%a.out", script)
    _until_idle(run)
    times = [float(log.read_text()) for log in logs.iterdir()]
    assert len(times) == TASKS, f"{len(times)} of {TASKS} scripts ran"
    return TASKS / (max(times) - began)


def array() -> None:
    with _slurm() as slurm, _pool() as (folder, pool):
        ours, theirs = interleave(3, partial(_array_rate, pool, folder), partial(_array_rate, slurm, folder))
    compare(f"An array of {TASKS:,} short scripts", ours, "Slurm", theirs, " a second", at_least(10))


def _fill_pool(flags: Callable[[int], list[str]]) -> None:
    """Call `sbatch` within this process, since 10,000 starts of Python would take a quarter of an hour."""
    from hirsel.slurm_commands.main import run

    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        for number in range(JOBS):
            assert run("sbatch", flags(number)) == 0


def queue() -> None:
    """The jobs are separate ones with names of their own. Eight run, and the rest wait for a CPU."""

    def flags(number: int) -> list[str]:
        return [f"--job-name=run-{number}", "--time=600", "--output=/dev/null", "--wrap=sleep 1d"]

    def listing_ms(run: Run) -> float:
        lines: list[str] = []
        took = milliseconds(lambda: lines.append(run("squeue")))
        assert lines[0].count("\n") == JOBS, "squeue did not list every job"
        return took

    with _slurm() as slurm, _pool() as (_, pool):
        _fill_pool(flags)
        try:
            ours, version = interleave(
                15, partial(listing_ms, pool), partial(command_ms, BIN / "hirsel", "--version")
            )
            # Only now, since Slurm's scheduler is never idle with such a queue.
            for number in range(JOBS):
                slurm("sbatch", *flags(number))
            beside, theirs = interleave(7, partial(listing_ms, pool), partial(listing_ms, slurm))
        finally:
            pool("scancel", "--me", "--signal=KILL")
    compare(f"`squeue` with {JOBS:,} jobs", ours, "`hirsel --version`", version, " ms", within(3))
    compare(f"`squeue` with {JOBS:,} jobs", beside, "Slurm's `squeue`", theirs, " ms", NO_TARGET)


if __name__ == "__main__":
    main(start, array, queue)
