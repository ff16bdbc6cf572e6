"""Short jobs and MPI jobs in a Slurm allocation of two nodes, beside `srun` and `mpirun`.

Run it from a batch script, with TMPDIR on a shared disk. Anywhere else each benchmark starts the tests' own
Slurm, which needs root.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from bench import CRASHED, CannotRun, at_least, compare, faster, interleave, main, milliseconds, size, within
from pools import BIN, command_ms, fresh_home, hirsel
from slurm_rig import running_slurm

TESTS = Path(__file__).parents[1] / "tests"
STEPS, TASKS, STREAM, SOAK = size((90, 2000, 12, 1000), (6, 100, 2, 10))
ONE_BY_ONE = ("--max-parallel", "1", "--no-requeue", "--mpi", "-n", "2", "--nodes", "2")


def in_an_allocation(benchmark: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(benchmark)
    def run() -> None:
        if "SLURM_JOB_ID" in os.environ:
            benchmark()
        else:
            _in_a_test_slurm(benchmark.__name__)

    return run


def _in_a_test_slurm(name: str) -> None:
    with running_slurm() as (folder, slurm):
        rows, errors, script = (Path(folder, file) for file in ("rows", "errors", "script"))
        script.write_text('#!/bin/sh\nexec "$@"\n')
        options = ("--parsable", "--exclusive", "--nodelist=small,large", f"-o{rows}", f"-e{errors}")
        command = (sys.executable, os.path.abspath(__file__), name, "--rows-only", *size([], ["--quick"]))
        state = slurm.until_over(slurm.run("sbatch", *options, script, *command), 3600)
        print(errors.read_text(), end="", file=sys.stderr)
        print(said := rows.read_text(), end="", flush=True)
    if not said:
        raise RuntimeError(f"its Slurm job gave no row, and is {state}")
    if state != "COMPLETED":
        sys.exit(CRASHED)


def _each_ms(count: int, *options: str) -> float:
    """Of an array's tasks. It raises if any fails."""
    array = ("submit", "--array", f"1-{count}", *options)
    return milliseconds(lambda: hirsel("wait", hirsel(*array).strip())) / count


def _step_rate(at_once: int) -> float:
    step = ("srun", "--nodes=1", "--ntasks=1", "--exact", "--overlap", "--output=step-%s.out", "true")
    with ThreadPoolExecutor(at_once) as threads:
        took = milliseconds(lambda: list(threads.map(lambda _: command_ms(*step), range(STEPS))))
    return 1000 * STEPS / took


@in_an_allocation
def steps() -> None:
    with fresh_home() as folder, contextlib.chdir(folder):
        hirsel("up")
        cpus = int(sum(node["cpus"] for node in json.loads(hirsel("status", "--json"))["nodes"]))
        ours, theirs = interleave(3, lambda: 1000 / _each_ms(TASKS, "true"), lambda: _step_rate(cpus))
    measure = f"`true` jobs in a Slurm allocation, {cpus} at a time"
    compare(measure, ours, "`srun` steps", theirs, " a second", at_least(10))


def _program(folder: Path) -> str:
    if not (BIN / "mpicc").exists():
        raise CannotRun("needs Open MPI: `pip install '.[bench]'`")
    # Looking for fabrics adds 1.2 s to every MPI_Init, whoever launches it.
    os.environ.update(OMPI_MCA_pml="ob1", OMPI_MCA_btl="self,sm,tcp")
    subprocess.run([BIN / "mpicc", TESTS / "rigs/mpi.c", "-o", folder / "program"], check=True)
    return str(folder / "program")


@in_an_allocation
def stream() -> None:
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1", SLURM_OVERLAP="1")
    with fresh_home() as folder:
        program = _program(folder)
        hirsel("up")
        _each_ms(1, *ONE_BY_ONE, program)  # which starts the DVM
        mpirun = (BIN / "mpirun", "-n", "2", "--map-by", "node", "--bind-to", "none", program)
        ours, theirs = interleave(
            3,
            lambda: _each_ms(STREAM, *ONE_BY_ONE, program),
            lambda: sum(command_ms(*mpirun) for _ in range(STREAM)) / STREAM,
        )
    measure = "2-rank MPI jobs over both nodes, one after another"
    compare(measure, ours, "A fresh `mpirun`", theirs, " ms each", faster(1))


def _footprint(home: Path) -> tuple[float, int]:
    """The MiB and the descriptors of all that this machine runs for the pool, the DVM included."""
    resident = descriptors = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get("HIRSEL_HOME", "").startswith(str(home)):
                resident += process.memory_info().rss
                descriptors += process.num_fds()
    return resident / 2**20, descriptors


@in_an_allocation
def soak() -> None:
    with fresh_home() as folder:
        program = _program(folder)
        hirsel("up")
        marks = []
        for _ in range(10):
            _each_ms(SOAK // 10, *ONE_BY_ONE, program)
            time.sleep(1)
            marks.append(_footprint(folder))
    half = f"in the second half of {SOAK:,} MPI jobs in a row, of which none failed"
    measures = f"Peak memory {half}", f"Peak descriptors {half}"
    for measure, unit, column in zip(
        measures, (" MiB", " descriptors"), zip(*marks, strict=True), strict=True
    ):
        compare(measure, [max(column[5:])], "The first half's", [max(column[:5])], unit, within(1.05))


if __name__ == "__main__":
    main(steps, stream, soak)
