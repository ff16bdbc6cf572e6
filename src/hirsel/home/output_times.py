"""This module reads the times of what went to an `--output` file, which holds nothing but the job's bytes.

The keeper notes them beside the job's other logs, as pairs of an offset in that file and a time.
"""

from __future__ import annotations

import bisect
import os
import struct

ENTRY = struct.Struct("<Qd")
_MOST_ENTRIES = 10_000


def times_path(head: str, stream: int) -> str:
    return f"{head}.times{stream + 1}"


def pieces_of(path: str, offset: int, size: int) -> list[tuple[int, float, int]]:
    """Divide these bytes, or the first of them, into pieces with a time each. There may be none."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            descriptor = file.fileno()

            def offset_of(number: int) -> int:
                return int(ENTRY.unpack(os.pread(descriptor, ENTRY.size, number * ENTRY.size))[0])

            count = os.fstat(descriptor).st_size // ENTRY.size
            first = max(0, bisect.bisect_right(range(count), offset, key=offset_of) - 1)
            data = os.pread(
                descriptor, min(count - first, _MOST_ENTRIES + 1) * ENTRY.size, first * ENTRY.size
            )
            entries = list(ENTRY.iter_unpack(data))
    except (OSError, struct.error):
        return []
    end, pieces = offset + size, []
    ends = [start for start, _ in entries[1:]] + [end] * (len(entries) <= _MOST_ENTRIES)
    for (_, at), until in zip(entries, ends, strict=False):
        if (length := min(until, end) - offset) > 0 and 0 <= at < 2**36:
            pieces.append((0, at, length))
            offset += length
    return pieces
