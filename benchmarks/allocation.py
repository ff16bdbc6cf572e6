"""Short jobs and MPI jobs in a Slurm allocation of two nodes, beside `srun` and `mpirun`.

Usage: python benchmarks/allocation.py [steps] [stream] [soak]

Run it from a batch script, with TMPDIR on a shared disk. Anywhere else it starts the tests' own Slurm, which
needs root.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil
from bench import BIN, chosen, fresh_home, hirsel, row, seconds

TESTS = Path(__file__).parents[1] / "tests"
STEPS, TASKS, STREAM, SOAK = 300, 3000, 40, 1000


def _rate(count: int, *options: str) -> float:
    began = time.perf_counter()
    hirsel("wait", hirsel("submit", "--array", f"1-{count}", *options).strip())
    return count / (time.perf_counter() - began)


def _step_rate(at_once: int) -> float:
    step = ("srun", "--nodes=1", "--ntasks=1", "--exact", "--overlap", "--output=step-%s.out", "true")
    began = time.perf_counter()
    with ThreadPoolExecutor(at_once) as threads:
        list(threads.map(lambda _: seconds(*step), range(STEPS)))
    return STEPS / (time.perf_counter() - began)


def steps() -> None:
    with fresh_home() as folder, contextlib.chdir(folder):
        hirsel("up")
        cpus = int(sum(node["cpus"] for node in json.loads(hirsel("status", "--json"))["nodes"]))
        pairs = [(_rate(TASKS, "true"), _step_rate(cpus)) for _ in range(3)]
    ours, theirs = map(median, zip(*pairs, strict=True))
    measure, ratio = f"`true` jobs, {cpus} at a time", ours / theirs
    row(measure, f"{ours:,.0f} a second ({ratio:.1f}x)", f"`srun` steps: {theirs:.1f}", "10x", ratio >= 10)


def _program(folder: Path) -> str:
    # Looking for fabrics adds 1.2 s to every MPI_Init, whoever launches it.
    os.environ.update(OMPI_MCA_pml="ob1", OMPI_MCA_btl="self,sm,tcp")
    subprocess.run([BIN / "mpicc", TESTS / "rigs/mpi.c", "-o", folder / "program"], check=True)
    return str(folder / "program")


def stream() -> None:
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1", SLURM_OVERLAP="1")
    with fresh_home() as folder:
        program = _program(folder)
        hirsel("up")
        mpirun = (BIN / "mpirun", "-n", "2", "--map-by", "node", "--bind-to", "none", program)
        pairs = [
            (
                1 / _rate(STREAM, "--max-parallel", "1", "--mpi", "-n", "2", "--nodes", "2", program),
                sum(seconds(*mpirun) for _ in range(STREAM)) / STREAM,
            )
            for _ in range(3)
        ]
    ours, theirs = (median(column) * 1000 for column in zip(*pairs, strict=True))
    measure = "2-rank MPI jobs over both nodes, one after another"
    row(
        measure,
        f"{ours:.0f} ms each ({theirs / ours:.2f}x)",
        f"`mpirun`: {theirs:.0f} ms",
        "faster",
        ours < theirs,
    )


def _footprint(home: Path) -> tuple[float, int]:
    """The MiB and the descriptors of all that this machine runs for the pool, the DVM included."""
    resident = descriptors = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get("HIRSEL_HOME", "").startswith(str(home)):
                resident += process.memory_info().rss
                descriptors += process.num_fds()
    return resident / 2**20, descriptors


def soak() -> None:
    with fresh_home() as folder:
        options = (
            "--max-parallel",
            "1",
            "--no-requeue",
            "--mpi",
            "-n",
            "2",
            "--nodes",
            "2",
            _program(folder),
        )
        hirsel("up")
        marks = []
        for _ in range(10):
            _rate(SOAK // 10, *options)  # raises if any fails
            time.sleep(2)
            marks.append(_footprint(folder))
    first_mib, first_open = map(max, zip(*marks[:5], strict=True))
    last_mib, last_open = map(max, zip(*marks[5:], strict=True))
    row(
        f"{SOAK:,} such jobs in a row",
        f"none failed; second half: at most {last_mib:.0f} MiB, {last_open} descriptors",
        f"First half: {first_mib:.0f} MiB, {first_open}",
        "none fails; level, within 5%",
        last_mib <= 1.05 * first_mib and last_open <= 1.05 * first_open,
    )


def in_a_test_slurm() -> int:
    sys.path.insert(0, str(TESTS))
    from rigs.hosts import Network
    from rigs.slurm import Slurm

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Network(Path(folder))) as network,
        contextlib.closing(Slurm(network, "benchmark")) as slurm,
    ):
        output, script = Path(folder, "output"), Path(folder, "script")
        script.write_text('#!/bin/sh\nexec "$@"\n')
        options = ("--parsable", "--exclusive", "--nodelist=small,large", f"--output={output}")
        job = slurm.run("sbatch", *options, script, sys.executable, os.path.abspath(__file__), *sys.argv[1:])
        state = slurm.until_over(job, 3600)
        print(output.read_text(), end="")
    return state != "COMPLETED"


if __name__ == "__main__":
    if "SLURM_JOB_ID" not in os.environ:
        sys.exit(in_a_test_slurm())
    for benchmark in chosen(steps, stream, soak):
        benchmark()
