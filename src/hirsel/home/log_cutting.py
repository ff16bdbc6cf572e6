"""This module makes room on a disk that runs short, by cutting the largest logs first."""

from __future__ import annotations

import contextlib
import os

from hirsel.home.disks import free_bytes
from hirsel.home.log_segments import cut_for_space, list_segments, long_logs, segment_path


def cuttable(logs: str) -> list[tuple[int, str]]:
    """Return the size and the folder of segments of each log that has a middle to lose, largest first."""
    found = []
    with contextlib.suppress(OSError), os.scandir(logs) as jobs:
        for folder in (folder for job in jobs for folder in long_logs(job.path)):
            with contextlib.suppress(OSError):
                listing = list_segments(folder)
                if listing.starts[2:] and (listing.held or not listing.short):
                    last = listing.starts[-1]
                    size = sum(last) - sum(listing.starts[0]) + os.path.getsize(segment_path(folder, last))
                    found.append((size, folder))
    return sorted(found, reverse=True)


def make_room(logs: str, wanted: int) -> None:
    """Cut logs until this many bytes are free, or will be once attached readers have caught up."""
    for _, folder in cuttable(logs):
        if free_bytes(os.statvfs(logs)) >= wanted:
            return
        wanted -= cut_for_space(folder).size


def cut_from(logs: str, size: int | None) -> int:
    """Cut every log of this size or more, and return the size of the largest that is left to cut."""
    for found, folder in cuttable(logs):
        if size is None or found < size:
            return found
        if cut_for_space(folder).size:  # more is freed as its attached reader catches up
            break
    return 0
