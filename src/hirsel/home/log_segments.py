"""This module defines how a rank's log lies on disk, and cuts one.

A log is a series of segments, which are files of records. A record is one read of one stream, with its time.
The first segment is the head. The others are in a folder of their own, and each is named for the number of
bytes that the two streams had produced before it. A log is cut by deleting segments from its middle, which
needs no free space and no lock, so any process of its user may do it while the keeper writes.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import struct
from typing import NamedTuple

from hirsel.home.files import remove_file

RECORD = struct.Struct("<BId")
"""This is the header of a record: its stream, its length in bytes, and when it was read."""
LONG = "long"
"""This folder of a job's holds one folder of segments for each log that has outgrown its head."""
EVERYTHING = 2**62

_POSITION = struct.Struct("<QQ")
_SEGMENT = re.compile(r"([0-9]{1,19})-([0-9]{1,19})")
_LIMIT = re.compile(r"limit-([0-9]{1,19})-([0-9]{1,19})")
_SHORT, _HELD = "short", "held"

Offsets = tuple[int, int]
"""This is a number of bytes of standard output, and one of standard error."""


class LogPaths(NamedTuple):
    """These are the paths of one rank's log in one attempt."""

    head: str
    folder: str


class Listing(NamedTuple):
    """This is what a log's folder of segments holds."""

    starts: list[Offsets]
    max_log: int | None = None
    """This is set once the log has passed that limit."""
    window: int = EVERYTHING
    """This many bytes before the last segment are kept."""
    short: bool = False
    """The log has been cut because the disk ran short."""
    held: bool = False
    """An attached reader is owed all that it has not yet read."""


def segment_path(folder: str, start: Offsets) -> str:
    return f"{folder}/{start[0]}-{start[1]}"


def limit_mark(folder: str, max_log: int, window: int) -> str:
    return f"{folder}/limit-{max_log}-{window}"


def short_mark(folder: str) -> str:
    return f"{folder}/{_SHORT}"


def hold_mark(folder: str) -> str:
    return f"{folder}/{_HELD}"


def list_segments(folder: str) -> Listing:
    try:
        earlier = _starts(os.listdir(folder))
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return Listing([])
    # A listing may show a segment that was made meanwhile and miss the one before it, which would look cut.
    starts = [start for start in _starts(names) if earlier and start <= earlier[-1]]
    limit = next(filter(None, map(_LIMIT.fullmatch, names)), None)
    window = 0 if _SHORT in names else int(limit[2]) if limit else EVERYTHING
    return Listing(starts, int(limit[1]) if limit else None, window, _SHORT in names, _HELD in names)


def _starts(names: list[str]) -> list[Offsets]:
    return sorted((int(match[1]), int(match[2])) for match in map(_SEGMENT.fullmatch, names) if match)


class Owed(NamedTuple):
    """This is what would have been deleted, but for an attached reader who has yet to read it."""

    segments: int = 0
    size: int = 0


def trim(folder: str) -> Owed:
    """Delete the segments that the log's marks no longer allow. The head and the last two always stay."""
    listing = list_segments(folder)
    starts = listing.starts
    read = _position(folder) if listing.held else (EVERYTHING, EVERYTHING)
    segments = size = 0
    for start, end in itertools.pairwise(starts[:-1]):
        if sum(starts[-1]) - sum(start) <= listing.window:
            break
        if end[0] <= read[0] and end[1] <= read[1]:
            remove_file(segment_path(folder, start))
        else:
            segments, size = segments + 1, size + sum(end) - sum(start)
    return Owed(segments, size)


def cut_for_space(folder: str) -> Owed:
    """Reduce a log to its start and its end, now and for as long as it is written."""
    with contextlib.suppress(OSError):
        try:
            os.close(os.open(short_mark(folder), os.O_WRONLY | os.O_CREAT, 0o600))
        except OSError:  # there is no room even for an empty file, until a segment has gone
            listing = list_segments(folder)
            if listing.starts[2:] and not listing.held:
                os.replace(segment_path(folder, listing.starts[0]), short_mark(folder))
                os.truncate(short_mark(folder), 0)
        return trim(folder)
    return Owed()


def acknowledge(folder: str, read: Offsets) -> None:
    """Note how much the attached reader has, and delete what was kept only for it."""
    with contextlib.suppress(OSError):
        with open(hold_mark(folder), "r+b", buffering=0) as file:
            file.write(_POSITION.pack(*read))
        trim(folder)


def release(folder: str) -> None:
    """Keep nothing more for an attached reader."""
    with contextlib.suppress(OSError):
        os.unlink(hold_mark(folder))
        trim(folder)


def new_hold() -> bytes:
    return _POSITION.pack(0, 0)


def _position(folder: str) -> Offsets:
    try:
        with open(hold_mark(folder), "rb") as file:
            output, error = _POSITION.unpack(file.read(_POSITION.size))
    except FileNotFoundError:
        return EVERYTHING, EVERYTHING
    except struct.error:
        return 0, 0
    return output, error


def long_logs(job_folder: str) -> list[str]:
    """Return the folders of segments of all of a job's logs that have one."""
    try:
        return [entry.path for entry in os.scandir(f"{job_folder}/{LONG}")]
    except OSError:
        return []
