"""This module runs one of the commands, imports no other, and reports its errors as Slurm would."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from typing import NoReturn

from hirsel.model.errors import HirselError
from hirsel.slurm_commands import COMMANDS, VERSION, errors


def run(name: str, argv: list[str]) -> int:
    """Run a command, and return its exit status."""
    errors.speak_as(name)
    for stream in (sys.stdout, sys.stderr):  # names and paths may hold any bytes
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="surrogateescape")
    try:
        if argv in (["-V"], ["--version"]):
            print(VERSION)
            return 0
        status: int = importlib.import_module(f"hirsel.slurm_commands.{name}").main(argv)
        return status
    except errors.SlurmError as error:
        errors.say(f"error: {error}")
        asks_for_a_job = name in ("sbatch", "salloc", "srun")
        return 255 if asks_for_a_job and isinstance(error, errors.UsageError) else error.status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    except (HirselError, OSError) as error:
        errors.say(f"error: {error}")
        return 1


def _defer_to_real_srun() -> None:
    """In a real allocation, whoever calls `srun` means that one's nodes, as `mpirun` and PRRTE do."""
    from hirsel.home.layout import real_slurm_job
    from hirsel.slurm.real_commands import real_command

    if real_slurm_job(os.environ):
        with contextlib.suppress(FileNotFoundError):
            path = real_command("srun")
            import signal

            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and tasks would too
                signal.signal(number, signal.SIG_DFL)
            os.execv(path, sys.argv[1:])


def main() -> NoReturn:
    for descriptor in range(3):  # a socket must not take the place of a stream that was closed
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(f"name one of these commands: {', '.join(COMMANDS)}")
    if sys.argv[1] == "srun" and "SLURM_JOB_NODELIST" in os.environ:
        _defer_to_real_srun()
    status = run(sys.argv[1], sys.argv[2:])
    with contextlib.suppress(OSError):
        if sys.stdout:
            sys.stdout.flush()
    os._exit(status)  # a thread may still be waiting for standard input
