"""This module finds the CPUs and RAM that this process may use, by its affinity and its cgroups."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path


def usable_millicpus(cgroups: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    limits = [len(os.sched_getaffinity(0)) * 1000]
    for folder in cgroup_folders("cpu", cgroups, membership):
        words = _words(folder / "cpu.max") or _words(
            folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"
        )
        if len(words) == 2 and words[0].isdigit():
            limits.append(int(words[0]) * 1000 // int(words[1]))
    return max(1000, min(limits))  # a job takes one CPU by default, and that must fit


def usable_memory(cgroups: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in cgroup_folders("memory", cgroups, membership):
        words = _words(folder / "memory.max", folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def cgroup_folders(controller: str, cgroups: str, membership: str) -> Iterator[Path]:
    """Yield our cgroup and each above it, in both versions of the hierarchy."""
    if not os.path.exists(membership):
        return
    for line in Path(membership).read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, own = Path(cgroups, controller if controllers else ""), Path(path.lstrip("/"))
            yield from (top / part for part in (own, *own.parents))


def _words(*files: Path) -> list[str]:
    return [word for file in files if os.access(file, os.R_OK) for word in file.read_text().split()]
