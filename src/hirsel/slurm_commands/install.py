"""This module writes Slurm's commands into a folder, each as a short script that runs Hirsel's."""

from __future__ import annotations

import os
import shlex
import sys

from hirsel.model.errors import BadRequest, Conflict
from hirsel.model.text import quoted_path
from hirsel.slurm.real_commands import OUR_MARK, is_ours
from hirsel.slurm_commands import COMMANDS

_SCRIPT = """#!{shell}
# One of Slurm's commands, as Hirsel gives it. `hirsel slurm install` wrote this file.
{prologue}exec {python} -P -m {package} {name} "$@"
"""
_PASS_ON_THE_ENVIRONMENT = ("sbatch", "srun", "salloc")
"""Debian's `sh` drops exported functions, such as `module`. Bash keeps them, and `-p` skips BASH_ENV."""


def install(folder: str) -> list[str]:
    """Return the paths written. Nothing is written if a file there is not from an earlier install."""
    paths = {name: os.path.join(os.path.abspath(os.path.expanduser(folder)), name) for name in COMMANDS}
    for path in paths.values():
        if os.path.lexists(path) and not is_ours(path):
            raise Conflict(
                f"{quoted_path(path)} is there already, and is not Hirsel's; choose another folder"
            )
    try:
        for name, path in paths.items():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shell, prologue = (
                ("/bin/bash -p", "set +p\n") if name in _PASS_ON_THE_ENVIRONMENT else ("/bin/sh", "")
            )
            python = shlex.quote(sys.executable)
            text = _SCRIPT.format(shell=shell, prologue=prologue, python=python, package=OUR_MARK, name=name)
            draft = f"{path}.{os.getpid()}"
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777), "wb") as file:
                file.write(os.fsencode(text))
            os.replace(draft, path)
    except OSError as error:
        raise BadRequest(f"cannot write in {quoted_path(folder)}: {error.strerror}") from None
    return list(paths.values())
