"""The one job step that holds an agent on every node. It outlives a controller, and the next takes it up."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
from collections.abc import Sequence
from typing import Any

import psutil

from hirsel.home.files import read_json, remove_file, write_json
from hirsel.slurm.allocation import Allocation, SlurmError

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


class Step:
    def __init__(self, allocation: Allocation, folder: str) -> None:
        self._allocation = allocation
        self._record, self._input = os.path.join(folder, "step.json"), os.path.join(folder, "step.input")
        self.log = os.path.join(folder, "srun.log")
        self._child: subprocess.Popen[bytes] | None = None
        self._srun: psutil.Process | None = None
        record = read_json(self._record) or {}
        if record.get("run") == allocation.run:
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

    def start(self, nodes: int, command: Sequence[str], orders: dict[str, Any]) -> None:
        """Every task reads `orders` from its standard input, which no other user can see."""
        remove_file(self._input)
        env = {name: value for name, value in os.environ.items() if not _MISLEADING.fullmatch(name)}
        try:
            os.mkfifo(self._input, 0o600)
            # Opened for writing too, so that it never comes to an end while srun has it.
            with open(self._input, "r+b", buffering=0) as pipe, open(self.log, "wb") as log:
                srun = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", *_OPTIONS, *command]
                self._child = subprocess.Popen(
                    srun, stdin=pipe, stdout=log, stderr=log, env=env, start_new_session=True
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
        """On SIGTERM, `srun` kills its tasks."""
        if self.running and (srun := self._child or self._srun):
            srun.terminate()

    def forget(self) -> None:
        remove_file(self._input)
        remove_file(self._record)

    def last_words(self) -> str:
        with contextlib.suppress(OSError), open(self.log, errors="replace") as log:
            return "".join(log.readlines()[-5:]).strip()[-1000:]
        return ""
