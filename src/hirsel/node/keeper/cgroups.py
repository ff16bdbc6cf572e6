"""This module gives each rank a cgroup (version 2), and sets its limits."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

from hirsel.node.keeper.reading import read_field, read_start

_MILLICPUS_PER_WEIGHT = 50
"""The greatest weight is 10,000, so this tells apart requests from 0.05 to 500 CPUs."""
_TASKS, _TASKS_PER_CPU = 32_768, 1024


def cgroup_of(pid: int | str) -> str | None:
    """Return the folder of the process's cgroup."""
    try:
        with open(f"/proc/{pid}/cgroup") as file:
            path = next((line[3:].strip() for line in file if line.startswith("0::")), None)
        with open("/proc/self/mounts", errors="replace") as file:
            top = next((line.split()[1] for line in file if line.split()[2] == "cgroup2"), None)
    except OSError:
        return None
    return None if path is None or top is None else os.path.normpath(top + path)


def delegated_cgroup(pid: int | str = "self") -> str | None:
    """Return the folder of the process's cgroup, if it is ours to divide."""
    folder = cgroup_of(pid)
    if not folder or not os.access(folder, os.W_OK) or not os.access(f"{folder}/cgroup.procs", os.W_OK):
        return None
    # Root can write anywhere, so it goes by the note that systemd leaves for Delegate=yes.
    noted = {"user.delegate", "trusted.delegate"}.intersection(_attributes(folder))
    return folder if noted or os.geteuid() != 0 else None


def _attributes(folder: str) -> list[str]:
    try:
        return os.listxattr(folder)
    except OSError:
        return []


class OomRecord(NamedTuple):
    """This is what the kernel did to a cgroup for lack of memory."""

    kills: int
    peak_at_limit: int | None
    """This is its peak, if it was its own limit that it ran into."""


class Cgroup:
    """This is one rank's cgroup, which holds even the processes that have shed every mark."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.controlled = False
        """It has the memory controller, and the rank but not the keeper is in it."""
        self.oom: OomRecord | None = None
        """This is read as a controlled cgroup is removed."""

    @contextlib.contextmanager
    def entered(self, back_to: str) -> Iterator[None]:
        """Have new processes be born in the cgroup, so that they have no moment in which to slip out."""
        inside = False
        with contextlib.suppress(OSError):  # the marks still find the rank's processes
            os.mkdir(self.path)
            os.chmod(self.path, 0o755)  # programs read their own limits, whatever the job's umask is
            write_control(f"{self.path}/cgroup.procs", "0")
            inside = True
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                write_control(f"{back_to}/cgroup.procs", "0")
                self.controlled = inside and os.path.exists(f"{self.path}/memory.max")

    def limit(self, millicpus: int, memory_max: int) -> None:
        """Set the rank's CPU weight, its bound on processes and threads, and any limit on its RAM."""
        set_cpu_weight(self.path, millicpus)
        settings = {"pids.max": min(_TASKS + _TASKS_PER_CPU * millicpus // 1000, _machine_tasks() // 2)}
        if memory_max:
            settings |= {"memory.oom.group": 1, "memory.swap.max": 0, "memory.max": memory_max}
        for name, value in settings.items():
            with contextlib.suppress(OSError):  # the watchdog enforces the limit on RAM too
                write_control(f"{self.path}/{name}", str(value))

    def members(self) -> set[int]:
        try:
            divided = os.stat(self.path).st_nlink > 2
        except OSError:
            return set()
        folders = [folder for folder, _, _ in os.walk(self.path)] if divided else [self.path]
        return {pid for folder in folders for pid in pids_in(folder)} - {0, os.getpid()}

    def kill(self) -> None:
        if os.getpid() not in pids_in(self.path):
            with contextlib.suppress(OSError):  # from Linux 5.14
                write_control(f"{self.path}/cgroup.kill", "1")

    def remove(self) -> None:
        if self.controlled:
            self.oom = self._read_oom()
        for folder, _, _ in os.walk(self.path, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def _read_oom(self) -> OomRecord:
        events, peak = read_start(f"{self.path}/memory.events", 256), None
        if (kills := read_field(events, b"oom_kill") or 0) and read_field(events, b"oom"):
            # The peak counts the page cache, so it is true only here, where that had all been reclaimed.
            sizes = (read_start(f"{self.path}/{name}", 32).strip() for name in ("memory.peak", "memory.max"))
            peak = next((int(size) for size in sizes if size.isdigit()), None)
        return OomRecord(kills, peak)


def set_cpu_weight(folder: str, millicpus: int) -> None:
    with contextlib.suppress(OSError):  # the cpu controller is not always delegated
        write_control(f"{folder}/cpu.weight", str(min(max(millicpus // _MILLICPUS_PER_WEIGHT, 1), 10_000)))


@functools.cache
def _machine_tasks() -> int:
    limits = (read_start(f"/proc/sys/kernel/{name}", 32) for name in ("pid_max", "threads-max"))
    return min((int(limit) for limit in limits if limit), default=_TASKS)


def pids_in(folder: str) -> set[int]:
    with contextlib.suppress(OSError), open(f"{folder}/cgroup.procs", "rb", buffering=0) as file:
        return set(map(int, file.readall().split()))
    return set()


def write_control(path: str, text: str) -> None:
    """Write to one of a cgroup's control files, in the single call that the kernel requires."""
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)
