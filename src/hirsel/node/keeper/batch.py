"""This module holds what the keeper does for a batch job: its script's copy, its files and its ids."""

from __future__ import annotations

import contextlib
import os
import stat
import time

from hirsel.home.layout import Home
from hirsel.model.batch.file_names import fill
from hirsel.model.batch.ids import numeric_id
from hirsel.model.batch.variables import identity_variables
from hirsel.model.jobs.folders import job_folder
from hirsel.model.jobs.spec import Batch, Command
from hirsel.model.messages import Start, TaskOrder
from hirsel.node.keeper.output.files import create_private
from hirsel.node.keeper.programs import OWN_FILES, CannotStart, shown
from hirsel.node.keeper.rank import Rank
from hirsel.node.launch.steps import POOLS_CHECKPOINTS


def script_path(home: Home, start: Start) -> str:
    """Return the path of the script's copy, which is kept and pruned with the job's logs."""
    assert start.command is not None
    return f"{home.logs}/{job_folder(start.job, start.command.tag)}/slurm_script"


def write_script(path: str, script: bytes, ticket: int) -> None:
    """Write the copy unless it is there. Other tasks of the array may be writing it too, or running it."""
    if not os.path.exists(path):
        with open(create_private(draft := f"{path}.{ticket}"), "wb") as file:
            file.write(script)
        os.chmod(draft, 0o700)
        os.rename(draft, path)


def file_named(pattern: bytes, batch: Batch, start: Start, task: TaskOrder, env: dict[bytes, bytes]) -> bytes:
    assert start.command is not None
    name = fill(
        os.fsdecode(pattern),
        job=start.job,
        index=task.index if start.array else None,
        name=start.name,
        user=os.fsdecode(batch.variables.get(b"SLURM_JOB_USER", b"")),
        node=os.fsdecode(env[b"HIRSEL_NODE"]),
    )
    return os.path.join(start.command.cwd, os.fsencode(name))


def empties_its_files(batch: Batch, task: TaskOrder) -> bool:
    """Say whether the attempt truncates its output files. By default, only the first attempt does."""
    return batch.open_mode == "truncate" or (batch.open_mode is None and task.attempt == 1)


def empty(path: bytes) -> None:
    with contextlib.suppress(OSError):  # opening it will say what is wrong
        os.truncate(path, 0)


def open_input(batch: Batch, start: Start, task: TaskOrder, env: dict[bytes, bytes]) -> int:
    """Open the file of `--input`. A pipe or a device is refused, since it could block the keeper."""
    path = file_named(batch.input or b"", batch, start, task, env)
    try:
        if not stat.S_ISREG(os.stat(path).st_mode) or path.startswith(OWN_FILES):
            raise CannotStart(126, f"its input, {shown(path)}, is not a plain file")
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise CannotStart(126, f"cannot read {shown(path)}: {error.strerror}") from None


def add_variables(env: dict[bytes, bytes], home: Home, start: Start, task: TaskOrder) -> None:
    env.pop(b"SLURM_RESTART_COUNT", None)  # the tasks on one grant share `env`
    own = identity_variables(start.job, task.index if start.array else None, task.attempt)
    env |= {name.encode(): value.encode() for name, value in own.items()}
    env[b"HIRSEL_SLURM_POOL"] = os.fsencode(home.reached_at)
    env[POOLS_CHECKPOINTS] = env[b"HIRSEL_CHECKPOINT_DIR"]


def pid_variable(command: Command) -> bytes | None:
    """Return the variable for the script's pid, but only if it names that, since it needs a slower fork."""
    named = command.batch and b"SLURM_TASK_PID" in (command.batch.script or b"")
    return b"SLURM_TASK_PID" if named else None


def stop_line(rank: Rank) -> bytes | None:
    """Return the last line for the output of a script that the pool stopped, in the words of Slurm's."""
    batch, halt = rank.start.command and rank.start.command.batch, rank.halt
    if not (batch and batch.script and halt) or rank.key[1]:
        return None
    task = next(task for task in rank.start.tasks if task.ticket == rank.key[0])
    job = numeric_id(rank.start.job, task.index if rank.start.array else None)
    where = f"JOB {job} ON {next(iter(rank.start.node_cpus))}"
    when = time.strftime("%Y-%m-%dT%H:%M:%S") + " DUE TO TIME LIMIT" * (halt.cause == "time")
    return f"hirsel: error: *** {where} CANCELLED AT {when} *** {halt.reason}\n".encode(errors="replace")
