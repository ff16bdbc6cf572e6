"""This module finds a rank's program and runs it, or says why not as a shell would."""

from __future__ import annotations

import errno
import os

from hirsel.model.batch.programs import HOLDER, words_before
from hirsel.model.jobs.spec import Command
from hirsel.model.messages import Start, TaskOrder
from hirsel.model.text import printable, readable
from hirsel.node.keeper.conditions import Conditions
from hirsel.node.keeper.sessions import Redirections, start_session
from hirsel.node.launch.protocol import DEFAULT_PATH

OWN_FILES = (b"/proc/", b"/dev/fd/", b"/dev/std")
"""A path that begins so would lead to one of the keeper's own files, and not to the job's."""


class CannotStart(Exception):
    """A rank cannot be started, and its job fails with this exit code."""

    def __init__(self, code: int, problem: str) -> None:
        super().__init__(problem)
        self.code = code


def shown(path: bytes) -> str:
    return printable(readable(path))


def arguments(start: Start, task: TaskOrder) -> list[bytes]:
    """Return the words to run. The spawner adds those of a batch script to its interpreter's."""
    assert start.command is not None
    if batch := start.command.batch:
        if 0 not in start.places:
            return list(map(str.encode, HOLDER))
        return words_before(batch.script) if batch.script else list(start.command.argv)
    if not start.array:
        return list(start.command.argv)
    return start.command.arguments(task.index, task.line, task.parameters)


def enter_folder(command: Command) -> None:
    try:
        os.chdir(command.cwd)
    except OSError as error:
        problem = f"cannot enter the folder {shown(command.cwd)}: {error.strerror}"
        raise CannotStart(126, problem + _remedies(command)) from None


def find_program(name: bytes, command: Command, env: dict[bytes, bytes]) -> bytes:
    """Enter the job's folder, and look there and on the submitter's PATH as a shell would."""
    enter_folder(command)
    folders = [b""] if b"/" in name else env.get(b"PATH", DEFAULT_PATH).split(b":")
    refused = None
    for folder in folders:
        path = name if b"/" in name else (folder or b".") + b"/" + name
        if os.access(path, os.F_OK):
            if os.access(path, os.X_OK) and os.path.isfile(path):
                return path
            if refused is None and (b"/" in name or os.path.isfile(path)):
                refused = path
    if refused is not None:
        hint = "; put its interpreter before it, or use chmod +x" if os.path.isfile(refused) else ""
        raise CannotStart(126, f"{shown(refused)} is not an executable file{hint}")
    hint = _remedies(command)
    variable, is_set, _ = name.partition(b"=")
    if is_set and variable.decode("latin-1").isidentifier() and b" " not in name:
        as_path = hint if b"/" in name else ""  # lr=0.1/run.sh may well be meant as a program
        hint = f"; put env before it to set a variable, or --grid for a sweep's parameter{as_path}"
    if b"/" in name:
        raise CannotStart(127, f"there is no program {shown(name)}{hint}")
    if b" " in name:
        hint = "; for a line of shell, use sh -c '...'"
    elif os.path.isfile(name):
        hint = f"; for the file in the job's folder, write ./{shown(name)}"
    raise CannotStart(127, f"the program {shown(name)} is not on the job's PATH{hint}")


def _remedies(command: Command) -> str:
    """Name the options for a node that lacks the submitter's folder or programs."""
    if command.batch:
        return "; a batch job needs its folder (--chdir) and programs on its nodes, which --nodelist chooses"
    if command.snapshot:
        files = "--snapshot brings nothing that is ignored or outside the project"
    else:
        files = "--snapshot brings the project along, --cwd names another folder"
    path = "--env PATH=... sets a PATH" if command.clean_env else "--clean-env uses the node's own PATH"
    return f"; {files}, and {path}"


def run_program(
    program: bytes,
    argv: list[bytes],
    env: dict[bytes, bytes],
    redirections: Redirections,
    conditions: Conditions,
    pid_variable: bytes | None = None,
) -> int:
    try:
        return start_session(program, argv, env, redirections, conditions, pid_variable=pid_variable)
    except OSError as error:
        if error.errno == errno.ENOEXEC and b"\0" not in _first_line(program):
            return run_program(b"/bin/sh", [b"/bin/sh", program, *argv[1:]], env, redirections, conditions)
        if error.errno == errno.ENOENT:
            line = _first_line(program)
            crlf = "; it was saved with Windows line endings" if line.endswith(b"\r") else ""
            needed = shown(line[2:].strip(b" ")) if line.startswith(b"#!") else "its loader"
            raise CannotStart(127, f"{shown(program)} needs {needed}, which is missing{crlf}") from None
        raise CannotStart(126, f"cannot run {shown(program)}: {error.strerror}") from None


def _first_line(program: bytes) -> bytes:
    try:
        with open(program, "rb") as file:
            return file.readline(256).rstrip(b"\n")
    except OSError:
        return b"\0"
