"""This module reads an allocation from Slurm's variables and commands."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping

from hirsel.home.layout import real_slurm_job
from hirsel.model.errors import HirselError
from hirsel.model.units import parse_duration
from hirsel.slurm.real_commands import real_command

_COMMAND_TIMEOUT = 30
_NOT_RUNNING = (
    "CANCELLED",
    "COMPLETED",
    "FAILED",
    "TIMEOUT",
    "NODE_FAIL",
    "PREEMPTED",
    "OUT_OF_MEMORY",
    "BOOT_FAIL",
    "DEADLINE",
    "PENDING",
    "REQUEUED",
    "REQUEUE_HOLD",
    "SPECIAL_EXIT",
)


class SlurmError(HirselError):
    """One of Slurm's commands failed, or Slurm described the allocation in an unknown form."""


def ask(*command: str) -> str:
    """Run one of Slurm's own commands, and return its output."""
    # A user's defaults for these commands would hide rows or change their form.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_"))}
    try:
        done = subprocess.run(
            [real_command(command[0]), *command[1:]],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=env,
            timeout=_COMMAND_TIMEOUT,
        )
    except OSError as error:
        raise SlurmError(f"cannot run Slurm's {command[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"Slurm's {command[0]} gave no answer within {_COMMAND_TIMEOUT} s") from None
    if done.returncode:
        raise SlurmError(f"Slurm's {command[0]} failed: {done.stderr.strip()[-300:]}")
    return done.stdout


def counts(text: str) -> list[int]:
    """Expand Slurm's list of counts: `4(x2),2` is 4, 4, 2."""
    parts = [re.fullmatch(r"([0-9]{1,6})(?:\(x([0-9]{1,6})\))?", part) for part in text.split(",")]
    if not all(parts):
        raise SlurmError(f"Slurm's list of counts {text[:80]!r} is in a form that is not known")
    return [int(part[1]) for part in parts if part for _ in range(int(part[2] or 1))]


def _job_field(job: str, field: str) -> str | None:
    """Return one field of the job's own row in `squeue`, or `None` if it has no row.

    An array's last task and a heterogeneous job's leader lend their id to the whole group, so `squeue`
    lists every member for it. Only `%A` differs between those rows.
    """
    listing = ask("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--format=%A {field}")
    rows = (line.split() for line in listing.splitlines())
    return next((row[1] for row in rows if len(row) == 2 and row[0] == job), None)


def job_state(job: str) -> str:
    """Return the state that `squeue` gives, or `COMPLETED` for a job that Slurm has forgotten."""
    try:
        return _job_field(job, "%T") or "COMPLETED"
    except SlurmError as error:
        if "Invalid job id" not in str(error):
            raise
        return "COMPLETED"


def is_over(job: str) -> bool:
    """Say whether none of the job's processes is left. One that is still `COMPLETING` is not over."""
    return job_state(job) in _NOT_RUNNING


class Allocation:
    """This is the Slurm job that this process runs in: its nodes, its CPUs and its time left."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.job = environ["SLURM_JOB_ID"]
        self.run = f"{self.job}.{environ.get('SLURM_RESTART_COUNT', '0')}"
        """Slurm keeps a job's id when it requeues the job."""

    @classmethod
    def here(cls) -> Allocation | None:
        """Return this process's allocation, if it has one.

        A Hirsel job has only its own slice, and a login through pam_slurm_adopt has no list of nodes, so
        neither counts.
        """
        names = os.environ.keys()
        inside = real_slurm_job(os.environ) and "SLURM_JOB_NODELIST" in names and "HIRSEL_JOB_ID" not in names
        return cls(os.environ) if inside else None

    def nodes(self) -> list[str]:
        return ask("scontrol", "show", "hostnames", self._environ["SLURM_JOB_NODELIST"]).split()

    def cpus(self) -> dict[str, int]:
        return self._by_node("SLURM_JOB_CPUS_PER_NODE")

    def slots(self) -> dict[str, int]:
        """Return each node's slots, as PRRTE counts them."""
        return self._by_node("SLURM_TASKS_PER_NODE")

    def seconds_left(self) -> float | None:
        left = _job_field(self.job, "%L") or ""
        if not re.fullmatch(r"[-0-9:]+", left):  # UNLIMITED, or INVALID once the time is past
            return 0.0 if left == "INVALID" else None
        return parse_duration("0:" * (2 - left.count(":")) + left, "Slurm's time left")

    def _by_node(self, variable: str) -> dict[str, int]:
        nodes, numbers = self.nodes(), counts(self._environ.get(variable, ""))
        if len(nodes) != len(numbers):
            raise SlurmError(f"{variable} counts {len(numbers)} nodes, but the allocation has {len(nodes)}")
        return dict(zip(nodes, numbers, strict=True))
