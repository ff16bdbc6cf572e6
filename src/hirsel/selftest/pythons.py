"""This module finds the PyTorch that the user's jobs would use, without importing it."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from pathlib import Path

from msgspec import Struct

_PROGRAM = str(Path(__file__).with_name("programs") / "pytorch.py")
_TIMEOUT = 20.0


class Torch(Struct, frozen=True):
    """This is one Python that has PyTorch."""

    python: str
    version: str
    cuda: str | None
    """The version of CUDA that PyTorch was built for, if any."""
    has_hirsel: bool

    def command(self, mode: str) -> list[str]:
        return [self.python, _PROGRAM, mode]


def find_torches() -> list[Torch]:
    """Look in the `python` on the user's PATH, and then in Hirsel's own. Builds for CUDA come first."""
    pythons = [shutil.which("python") or shutil.which("python3"), sys.executable]
    found = filter(None, map(_describe, dict.fromkeys(filter(None, pythons))))
    return sorted(found, key=lambda torch: torch.cuda is None)


def _describe(python: str) -> Torch | None:
    command = [python, _PROGRAM, "describe"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT)
        return Torch(**json.loads(done.stdout.splitlines()[-1]))
    except (OSError, subprocess.TimeoutExpired, IndexError, TypeError, ValueError):
        return None
