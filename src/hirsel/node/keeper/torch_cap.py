"""This module caps PyTorch's memory, but only where it is certain that the job's PyTorch knows how.

Releases before 2.10 raise on the option, and so may early builds of 2.10, such as NGC's `2.10.0a0`. So it is
set only when the program is a Python whose every PyTorch in reach is new enough; a shell script, which could
activate any, gets no cap.
"""

from __future__ import annotations

import glob
import os
import re

from hirsel.node.keeper.reading import read_start
from hirsel.node.launch.environment import add_default

_VARIABLE = b"PYTORCH_CUDA_ALLOC_CONF"
_OPTION = b"per_process_memory_fraction"
_VERSION = re.compile(rb"__version__ = ['\"]([0-9]+)\.([0-9]+)(\.0\.?(?:a|b|dev))?")


def cap_torch(env: dict[bytes, bytes], program: bytes, cwd: bytes, fraction: float) -> None:
    # This variable hides the newer PYTORCH_ALLOC_CONF, so whatever that says is carried over.
    theirs = env.get(_VARIABLE) or env.get(b"PYTORCH_ALLOC_CONF", b"")
    if _OPTION in theirs or not _knows_the_option(env, program, cwd):
        return
    env.pop(_VARIABLE, None)
    add_default(env, _VARIABLE, b",".join(filter(None, [theirs, b"%s:%g" % (_OPTION, fraction)])))


def _knows_the_option(env: dict[bytes, bytes], program: bytes, cwd: bytes) -> bool:
    python = _interpreter(os.path.join(cwd, program))
    if python is None or b"PYTHONHOME" in env:
        return False
    prefixes = {os.path.dirname(os.path.dirname(path)) for path in (python, os.path.realpath(python))}
    prefixes |= {b"/usr/local"} if b"/usr" in prefixes else set()
    prefixes.add(env.get(b"PYTHONUSERBASE") or env.get(b"HOME", b"") + b"/.local")
    folders = [cwd, *(os.path.join(cwd, path) for path in env.get(b"PYTHONPATH", b"").split(b":"))]
    for prefix in prefixes:
        folders += glob.glob(glob.escape(prefix) + b"/lib*/python3*/*-packages")
    packages = [folder + b"/torch" for folder in folders if os.path.isdir(folder + b"/torch")]
    return bool(packages) and all(map(_is_new_enough, packages))


def _interpreter(program: bytes) -> bytes | None:
    """Return the program if it is Python, or the Python that an installed command names in its first line."""
    head = read_start(program, 1024)
    if head.startswith(b"#!"):
        program = next(iter(head[2:].split()), b"")
        head = read_start(program, 1024)
    is_python = head.startswith(b"\x7fELF") and os.path.basename(program).startswith(b"python")
    return program if is_python else None


def _is_new_enough(package: bytes) -> bool:
    if (match := _VERSION.search(read_start(package + b"/version.py", 1024))) is None:
        return False
    release, early_build = (int(match[1]), int(match[2])), match[3] is not None
    return release > (2, 10) if early_build else release >= (2, 10)
