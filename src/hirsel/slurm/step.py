"""This module runs the agents' job steps. They outlive a controller, and the next one adopts them."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import subprocess
from collections.abc import Sequence, Set
from typing import Any

import psutil

from hirsel.home.files import read_json, remove_file, write_json
from hirsel.slurm.allocation import Allocation, SlurmError
from hirsel.slurm.real_commands import real_command
from hirsel.slurm.step_plan import StepPlan

STOP = b"stop\n"
_MISLEADING = re.compile(
    r"SLURM_(NTASKS\w*|NPROCS|(CPUS|TRES|MEM|THREADS)_PER_\w+|GPUS\w*|GRES\w*|\w*_BIND\w*|DISTRIBUTION|HINT"
    r"|HOSTFILE|EXCLUSIVE|EXACT|LABELIO|STD\w+MODE|EXPORT_ENV|STEP\w*)|SRUN_\w+"
    r"|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
"""`srun` would read these as requests, or hand one node's devices on to another."""
_OPTIONS = (
    *("--ntasks-per-node=1", "--whole", "--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL"),
    *("--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--input=all", "--label", "--job-name=hirsel"),
)
_SETTINGS = {"SLURM_OOM_KILL_STEP": "0"}
"""A site's `OOMKillStep` would end every agent when one job runs out of memory. Slurm before 24.11 would
refuse the flag for this, but ignores the variable."""


class Step:
    """A step is one `srun`, with a task on each of its nodes."""

    def __init__(self, allocation: Allocation, folder: str, number: int) -> None:
        self._allocation = allocation
        suffix = f"-{number}" if number else ""
        self._record = os.path.join(folder, f"step{suffix}.json")
        self._input = os.path.join(folder, f"step{suffix}.input")
        self.log = os.path.join(folder, f"srun{suffix}.log")
        self._nodes: Sequence[str] | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._srun: psutil.Process | None = None
        record = read_json(self._record) or {}
        self.recorded = record.get("run") == allocation.run
        """True if an earlier controller in this allocation started the step."""
        if self.recorded:
            with contextlib.suppress(psutil.Error):
                if "--job-name=hirsel" in (found := psutil.Process(record["pid"])).cmdline():
                    self._srun = found

    @property
    def running(self) -> bool:
        if self._child is not None:
            return self._child.poll() is None
        with contextlib.suppress(psutil.Error):
            return bool(
                self._srun and self._srun.is_running() and self._srun.status() != psutil.STATUS_ZOMBIE
            )
        return False

    def may_hold(self, nodes: Set[str]) -> bool:
        """Return whether the step runs, and may have a task on one of these nodes."""
        return self.running and (self._nodes is None or not nodes.isdisjoint(self._nodes))

    def start(self, plan: StepPlan, command: Sequence[str], orders: dict[str, Any]) -> None:
        """Start `srun`. Every task reads `orders` from its standard input, which no other user can see."""
        remove_file(self._input)
        self._nodes = plan.nodes
        env = {name: value for name, value in os.environ.items() if not _MISLEADING.fullmatch(name)}
        try:
            os.mkfifo(self._input, 0o600)
            # Opened for writing too, so that it never comes to an end while srun has it.
            with open(self._input, "r+b", buffering=0) as pipe, open(self.log, "wb") as log:
                srun = [real_command("srun"), *plan.options, *_OPTIONS, *command]
                self._child = subprocess.Popen(
                    srun, stdin=pipe, stdout=log, stderr=log, env=env | _SETTINGS, start_new_session=True
                )
                write_json(self._record, {"run": self._allocation.run, "pid": self._child.pid})
        except OSError as error:
            raise SlurmError(f"cannot run Slurm's srun: {error.strerror}") from None
        self.tell(json.dumps(orders).encode() + b"\n")

    def tell(self, line: bytes) -> None:
        with (
            contextlib.suppress(OSError),
            open(os.open(self._input, os.O_WRONLY | os.O_NONBLOCK), "wb") as pipe,
        ):
            os.set_blocking(pipe.fileno(), True)
            pipe.write(line)

    def kill(self) -> None:
        """Send `srun` SIGTERM, on which it kills its tasks."""
        if self.running and (srun := self._child or self._srun):
            srun.terminate()

    def forget(self) -> None:
        remove_file(self._input)
        remove_file(self._record)

    def last_words(self) -> str:
        with contextlib.suppress(OSError), open(self.log, errors="replace") as log:
            return "".join(log.readlines()[-5:]).strip()[-1000:]
        return ""


def recorded_steps(allocation: Allocation, folder: str) -> list[Step]:
    """Return the steps that an earlier controller started in this allocation."""
    steps = (Step(allocation, folder, number) for number in itertools.count())
    return list(itertools.takewhile(lambda step: step.recorded, steps))
