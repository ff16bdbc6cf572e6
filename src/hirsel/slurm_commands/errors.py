"""This module holds what the commands say on standard error, each line after the command's name."""

from __future__ import annotations

import contextlib
import sys

_command = "slurm"
_noted: set[str] = set()


class SlurmError(Exception):
    """A command cannot go on. It prints `NAME: error: TEXT`, and exits with `status`."""

    def __init__(self, text: str, status: int = 1) -> None:
        super().__init__(text)
        self.status = status


class UsageError(SlurmError):
    """A flag is unknown or malformed. The commands that ask for a job then exit with 255."""


def speak_as(command: str) -> None:
    global _command
    _command = command
    _noted.clear()


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        if sys.stderr:
            print(f"{_command}: {text}", file=sys.stderr, flush=True)


def note(text: str) -> None:
    """Say something that does not stop the command, once."""
    if text not in _noted:
        _noted.add(text)
        say(text)
