"""This module finds the disks that have run short, and measures and deletes jobs' folders on them."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable

from hirsel.home.disks import free_bytes, log_margin, shortage
from hirsel.home.layout import Home
from hirsel.model.disk_use import FolderKind, JobFolder, ShortDisk
from hirsel.model.jobs.folders import job_folder, job_of_folder

_KINDS: tuple[FolderKind, ...] = ("logs", "checkpoints")


def short_disk(path: str) -> ShortDisk | None:
    """Describe the disk that this folder is on, or would be made on, unless it has plenty of room."""
    while not os.path.exists(path) and path != "/":
        path = os.path.dirname(path)
    stats, problem = os.statvfs(path), shortage(path)
    # It counts as short just before keepers would cut their own users' logs, which may not be the largest.
    if not problem and free_bytes(stats) >= log_margin(stats) * 3 // 2:
        return None
    return ShortDisk(path, os.stat(path).st_dev, stats.f_blocks * stats.f_frsize, free_bytes(stats), problem)


def list_folders(home: Home, measure: bool) -> list[JobFolder]:
    """List the jobs' folders of checkpoints. With `measure`, add those of logs, and the size of each."""
    folders = []
    for kind in _KINDS if measure else _KINDS[1:]:
        with contextlib.suppress(OSError), os.scandir(getattr(home, kind)) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if (name := job_of_folder(entry.name)) and entry.is_dir(follow_symlinks=False):
                        size = _size(entry.path) if measure else 0
                        folders.append(JobFolder(kind, *name, size=size, device=entry.stat().st_dev))
    return folders


def delete_checkpoints(home: Home, folders: Iterable[JobFolder]) -> tuple[list[JobFolder], list[str]]:
    """Return the folders that were deleted, with their sizes, and why any other could not be."""
    deleted, problems = [], []
    for folder in folders:
        size = _size(path := os.path.join(home.checkpoints, job_folder(folder.job, folder.tag)))
        try:
            shutil.rmtree(path)
            deleted.append(JobFolder("checkpoints", folder.job, folder.tag, size=size))
        except OSError as error:
            if os.path.lexists(path):  # or another node that shares the folder has deleted it
                problems.append(f"cannot delete {path}: {error.strerror or error}")
    return deleted, problems


def _size(top: str) -> int:
    """Return the room that a folder takes. Links are not followed."""
    total, unvisited = 0, [top]
    while unvisited:
        with contextlib.suppress(OSError), os.scandir(unvisited.pop()) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    total += entry.stat(follow_symlinks=False).st_blocks * 512
                    if entry.is_dir(follow_symlinks=False):
                        unvisited.append(entry.path)
    return total
