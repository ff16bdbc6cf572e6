"""This module tells what kind of disk a folder is on, and whether it has free space."""

from __future__ import annotations

import os
import re

from hirsel.model.units import MIB, format_size

_NETWORK = re.compile(
    r"nfs4?|cifs|smb3|lustre|gpfs|beegfs|ceph|glusterfs|afs|panfs|wekafs|9p|virtiofs|fuse\..*"
)


def is_networked(path: str, mounts: str = "/proc/self/mounts") -> bool:
    path, kind, longest = os.path.join(os.path.realpath(path), ""), "", 0
    with open(mounts, errors="surrogateescape") as table:
        for line in table:
            _, point, filesystem, *_ = line.split(" ")
            point = os.path.join(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point), "")
            if path.startswith(point) and len(point) >= longest:
                kind, longest = filesystem, len(point)
    return _NETWORK.fullmatch(kind) is not None


def disk_size(path: str) -> int:
    stats = os.statvfs(path)
    return stats.f_blocks * stats.f_frsize


def free_bytes(stats: os.statvfs_result) -> int:
    return (stats.f_bfree if os.geteuid() == 0 else stats.f_bavail) * stats.f_frsize


def log_margin(stats: os.statvfs_result) -> int:
    """Return how much of a disk logs must leave free. That is well above what counts as full."""
    return min(512 * MIB, stats.f_blocks * stats.f_frsize // 8)


def shortage(path: str) -> str | None:
    """Say why nothing new should be begun on this disk, or return `None` if it has enough space."""
    try:
        stats = os.statvfs(path)
    except OSError as error:
        return f"{path}: {error.strerror}"
    free = free_bytes(stats)
    if free < min(16 * MIB, stats.f_blocks * stats.f_frsize // 32):
        return f"the disk of {path} is full: {format_size(free)} free"
    if stats.f_files and stats.f_favail < 8:
        return f"the disk of {path} is full: it can hold no more files"
    return None
