"""This module says what the ranks of a batch job run."""

from __future__ import annotations

import os
import posixpath
import re

COMMANDS_FOLDER = posixpath.normpath(f"{__file__}/../../../slurm_commands/bin")
"""This is first on a job's PATH. To a real Slurm's commands, the job's id would name some other job."""
_SLEEP = "PATH=$PATH:/usr/bin:/bin exec sleep 2147483647"
HOLDER = ("/bin/sh", "-c", _SLEEP)
"""This keeps a rank alive, so that steps can run within it."""
HOLDER_UNTIL_TOLD = ("/bin/sh", "-c", f'read status && exit "$status"; {_SLEEP}')
"""This does the same, until it reads a status to exit with."""
_LOGIN_SHELL = re.compile(rb"(.*[/ ])?(ba|da|z|k)?sh +(-[a-z]+ +)*(--login|-[a-z]*l[a-z]*)( +-[a-z]+)*")


def words_before(script: bytes) -> list[bytes]:
    """Return the words that run a script, whose path and arguments follow them.

    A login shell's profile may set PATH anew, as Debian's does, so there our commands are put back after it.
    """
    words = interpreter_of(script)
    if not _LOGIN_SHELL.fullmatch(b" ".join(words)):
        return words
    folder = os.fsencode(COMMANDS_FOLDER).replace(b"'", b"'\\''")
    return [*words, b"-c", b"PATH='" + folder + b'\':$PATH; . "$0"']


def interpreter_of(script: bytes) -> list[bytes]:
    """Return the program on a script's `#!` line and its one argument, split as Linux splits them."""
    return script[2:4096].partition(b"\n")[0].strip().split(None, 1)
