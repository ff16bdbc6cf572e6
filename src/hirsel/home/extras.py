"""This module builds the command that adds an extra to this very installation.

It names the extra's own packages and this Python. Hirsel is on no index, so a command that named it could
fetch a stranger's package, and a bare `pip` is often another environment's, as under pipx and uv.
"""

from __future__ import annotations

import contextlib
import importlib.util
import re
import shlex
import sys


def install_command(extra: str) -> str:
    from importlib.metadata import PackageNotFoundError, distribution

    packages, installer = [], ""
    with contextlib.suppress(PackageNotFoundError):
        own = distribution("hirsel")
        marked = (re.fullmatch(rf"(.*?) *; *extra == ['\"]{extra}['\"]", line) for line in own.requires or ())
        packages, installer = [each[1] for each in marked if each], own.read_text("INSTALLER") or ""
    # A clone may never have been installed, or not since it gained the extra.
    packages = packages or [f".[{extra}]"]
    if importlib.util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *packages])
    if installer.strip() == "uv":
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *packages])
    return shlex.join(["pip", "--python", sys.executable, "install", *packages])
