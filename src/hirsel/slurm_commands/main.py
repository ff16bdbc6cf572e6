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
        return error.status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    except (HirselError, OSError) as error:
        errors.say(f"error: {error}")
        return 1


def main() -> NoReturn:
    for descriptor in range(3):  # a socket must not take the place of a stream that was closed
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(f"name one of these commands: {', '.join(COMMANDS)}")
    status = run(sys.argv[1], sys.argv[2:])
    with contextlib.suppress(OSError):
        if sys.stdout:
            sys.stdout.flush()
    os._exit(status)  # a thread may still be waiting for standard input
