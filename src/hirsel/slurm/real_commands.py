"""This module finds Slurm's own commands, even where Hirsel's of the same names come first on the PATH."""

from __future__ import annotations

import contextlib
import errno
import os

OUR_MARK = "hirsel.slurm_commands"
"""Each of Hirsel's commands is a short script that names this module."""
_LONGEST_SCRIPT = 8192


def is_ours(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        head = file.read(_LONGEST_SCRIPT)
        return head.startswith(b"#!") and OUR_MARK.encode() in head
    return False


def real_command(name: str) -> str:
    """Return the path of the first such program that is not Hirsel's, or raise `FileNotFoundError`."""
    for folder in os.get_exec_path():
        path = os.path.join(folder or ".", name)
        if os.path.isfile(path) and os.access(path, os.X_OK) and not is_ours(path):
            return path
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
