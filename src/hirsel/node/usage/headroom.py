"""This module reads how much RAM is left, on the machine and under each cgroup that limits the node."""

from __future__ import annotations

import os
import re
from pathlib import Path

from hirsel.node.host_limits import cgroup_folders
from hirsel.node.keeper.reading import read_field, read_start
from hirsel.node.usage.policy import Headroom

_VERSION_2 = "memory.max", "memory.current", (b"active_file", b"inactive_file", b"slab_reclaimable")
_VERSION_1 = "memory.limit_in_bytes", "memory.usage_in_bytes", (b"total_active_file", b"total_inactive_file")
"""These are the files of a cgroup's limit and of its use, and the parts of that use that are caches."""
_ARC = re.compile(rb"^(c_min|size) +[0-9]+ +([0-9]+)$", re.MULTILINE)


class HeadroomReader:
    """This class finds the tightest of the node's limits. Caches and free swap count as free."""

    def __init__(self, proc: str = "/proc", cgroups: str = "/sys/fs/cgroup") -> None:
        self._proc = proc
        self._cgroups = [
            (folder, files)
            for folder in cgroup_folders("memory", cgroups, f"{proc}/self/cgroup")
            for files in (_VERSION_2, _VERSION_1)
            if os.path.exists(folder / files[0])
        ]

    def read(self) -> Headroom:
        text = read_start(f"{self._proc}/meminfo", 4096)
        total, available, swap = (
            (read_field(text, name) or 0) * 1024 for name in (b"MemTotal:", b"MemAvailable:", b"SwapFree:")
        )
        found = [Headroom(available + swap + self._zfs_cache(), total)]
        for folder, (limit_file, use_file, caches) in self._cgroups:
            if (limit := _number(folder / limit_file)) is not None and limit < total:
                stat = read_start(f"{folder}/memory.stat", 8192)
                used = (_number(folder / use_file) or 0) - sum(read_field(stat, name) or 0 for name in caches)
                found.append(Headroom(limit - used + min(swap, _swap_left(folder, swap)), limit))
        return min(found, key=lambda each: each.spare)

    def oom_kills(self) -> int:
        """Return how many processes the kernel has killed for lack of memory since it booted."""
        return read_field(read_start(f"{self._proc}/vmstat", 16384), b"oom_kill") or 0

    def _zfs_cache(self) -> int:
        """Return what ZFS would give back of its cache, which Linux does not count as available."""
        arc = dict(_ARC.findall(read_start(f"{self._proc}/spl/kstat/zfs/arcstats", 16384)))
        return max(0, int(arc.get(b"size", 0)) - int(arc.get(b"c_min", 0)))


def _swap_left(folder: Path, unlimited: int) -> int:
    if not unlimited:
        return 0
    if (limit := _number(folder / "memory.swap.max")) is not None:
        return max(0, limit - (_number(folder / "memory.swap.current") or 0))
    if (both := _number(folder / "memory.memsw.limit_in_bytes")) is not None:
        swapped = read_field(read_start(f"{folder}/memory.stat", 8192), b"total_swap") or 0
        return max(0, both - (_number(folder / "memory.limit_in_bytes") or 0) - swapped)
    return unlimited


def _number(path: Path) -> int | None:
    text = read_start(str(path), 32).strip()
    return int(text) if text.isdigit() else None
