"""This module gives each rank a cgroup, where the keeper's own (version 2) has been delegated to it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


def delegated_cgroup(pid: int | str = "self") -> str | None:
    """Return the folder of the process's cgroup, if it is ours to divide."""
    try:
        with open(f"/proc/{pid}/cgroup") as file:
            path = next((line[3:].strip() for line in file if line.startswith("0::")), None)
        with open("/proc/self/mounts", errors="replace") as file:
            top = next((line.split()[1] for line in file if line.split()[2] == "cgroup2"), None)
    except OSError:
        return None
    if path is None or top is None:
        return None
    folder = os.path.normpath(top + path)
    if not os.access(folder, os.W_OK) or not os.access(f"{folder}/cgroup.procs", os.W_OK):
        return None
    # Root can write anywhere, so it goes by the note that systemd leaves for Delegate=yes.
    noted = {"user.delegate", "trusted.delegate"}.intersection(_attributes(folder))
    return folder if noted or os.geteuid() != 0 else None


def _attributes(folder: str) -> list[str]:
    try:
        return os.listxattr(folder)
    except OSError:
        return []


class Cgroup:
    """This is one rank's cgroup, which holds even the processes that have shed every mark."""

    def __init__(self, path: str) -> None:
        self.path = path

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Have new processes be born in the cgroup, so that they have no moment in which to slip out."""
        with contextlib.suppress(OSError):  # the marks still find the rank's processes
            os.mkdir(self.path)
            _write(f"{self.path}/cgroup.procs", "0")
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                _write(f"{os.path.dirname(self.path)}/cgroup.procs", "0")

    def members(self) -> set[int]:
        return {pid for folder, _, _ in os.walk(self.path) for pid in _pids_in(folder)} - {0, os.getpid()}

    def kill(self) -> None:
        if os.getpid() not in _pids_in(self.path):
            with contextlib.suppress(OSError):  # from Linux 5.14
                _write(f"{self.path}/cgroup.kill", "1")

    def remove(self) -> None:
        for folder, _, _ in os.walk(self.path, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)


def _pids_in(folder: str) -> set[int]:
    with contextlib.suppress(OSError), open(f"{folder}/cgroup.procs") as file:
        return set(map(int, file))
    return set()


def _write(path: str, text: str) -> None:
    with open(os.open(path, os.O_WRONLY), "w") as file:
        file.write(text)
