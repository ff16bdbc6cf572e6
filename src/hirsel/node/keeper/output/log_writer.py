"""This module writes one rank's own log, and keeps it within `max_log` and within the room on its disk."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable

from hirsel.home import log_segments as segments
from hirsel.home.disks import free_bytes, log_margin
from hirsel.home.files import write_all
from hirsel.home.log_cutting import make_room
from hirsel.home.log_segments import EVERYTHING, RECORD, LogPaths
from hirsel.model.units import MIB
from hirsel.node.keeper.output.files import NO_ROOM, RETRY_INTERVAL, create_private

_LEAST_HEAD = 2**14
"""The disk is not looked at for a log smaller than this."""
_LARGEST_HEAD, _LARGEST_SEGMENT = MIB, 32 * MIB
_RECORDS = 4096
"""A reader goes through a segment's records to find its place, so a segment has about this many at most."""
_MOST_OWED = segments.Owed(segments=256, size=8 * MIB)
"""A rank waits for its attached reader once this much is kept beyond `max_log`."""
_READER_POLL_INTERVAL = 0.02
_UNWRITTEN = 2**14
"""This much of the latest output is kept in memory while the disk takes none, and at last in the exit."""
_SEARCH_INTERVAL = 5.0


class Room:
    """This class watches the disk of a keeper's logs, for all of their writers."""

    def __init__(self, logs: str) -> None:
        self._logs = logs
        self._lock, self._search_at = threading.Lock(), 0.0

    def look(self, descriptor: int) -> tuple[int, bool]:
        """Return the size of the file's disk, and whether it is short even once larger logs are cut."""
        stats = os.fstatvfs(descriptor)
        margin = log_margin(stats)
        if free_bytes(stats) < margin:
            self.make(2 * margin)
            stats = os.fstatvfs(descriptor)
        return stats.f_blocks * stats.f_frsize or EVERYTHING, free_bytes(stats) < margin

    def make(self, wanted: int) -> None:
        """Cut the largest logs. A search that could not find enough is not repeated at once."""
        with self._lock, contextlib.suppress(OSError):
            if time.monotonic() >= self._search_at:
                make_room(self._logs, wanted)
                if free_bytes(stats := os.statvfs(self._logs)) < min(wanted, log_margin(stats)):
                    self._search_at = time.monotonic() + _SEARCH_INTERVAL


class LogWriter:
    """A writer appends records to a log's last segment, begins new segments, and deletes old ones.

    It makes no file until there is something to write. It may wait, so it is used only by the file threads.
    """

    def __init__(self, paths: LogPaths, room: Room, max_log: int | None, attached: bool, array: bool) -> None:
        self.sizes = [0, 0]
        """This counts each stream's bytes that have been written or dropped."""
        self.ending = False
        """The rank has gone, so nothing is gained by waiting for its reader."""
        self._paths, self._room, self._max_log = paths, room, max_log or EVERYTHING
        self._attached, self._array = attached, array
        self._descriptor: int | None = None
        self._begun = self._has_folder = self._over_limit = self._short = False
        self._head = min(_LARGEST_HEAD, self._max_log // 4)
        self._largest = min(_LARGEST_SEGMENT, self._max_log // 8)
        self._capacity, self._used = min(_LEAST_HEAD, self._head), 0
        self._segments = self._records = 0
        self._at_line_start = True
        self._unwritten: list[tuple[int, float, bytes]] = []
        self._retry_at = 0.0

    def write(self, stream: int, at: float, data: bytes, warn: Callable[[str], None]) -> None:
        self._unwritten.append((stream, at, data))
        if time.monotonic() >= self._retry_at or (self._attached and self._must_wait()):
            self._flush(warn)
        if self._unwritten:
            self._drop_excess()

    def close(self, warn: Callable[[str], None]) -> tuple[bytes, bytes]:
        """Return the end of each stream that the disk would not take."""
        self._flush(warn)
        self._end_segment()
        if self._over_limit:
            with contextlib.suppress(OSError):
                segments.trim(self._paths.folder)
        output, error = (b"".join(data for each, _, data in self._unwritten if each == n) for n in (0, 1))
        return output, error

    def _flush(self, warn: Callable[[str], None]) -> None:
        made_room = False
        while self._unwritten:
            try:
                self._write_next()
            except OSError as error:
                self._end_segment()
                if error.errno in NO_ROOM and not made_room:
                    made_room = True
                    self._cut_for_failed_write(error)
                elif error.errno in (*NO_ROOM, errno.EMFILE) and self._must_wait():
                    warn(f"it had to wait for room for its log: {error.strerror}")
                    time.sleep(RETRY_INTERVAL)
                else:
                    warn(f"cannot write all of its log {self._paths.head}: {error.strerror}")
                    self._retry_at = time.monotonic() + RETRY_INTERVAL
                    return

    def _cut_for_failed_write(self, error: OSError) -> None:
        """Make room. A quota does not show as a lack of free space, so then this log is the one to cut."""
        if error.errno == errno.ENOSPC:
            self._room.make(_LARGEST_SEGMENT)
        if self._has_folder:
            segments.cut_for_space(self._paths.folder)

    def _drop_excess(self) -> None:
        """Give up all but the end of what could not be written."""
        excess = self._excess()
        while excess > 0:
            excess -= self._advance(excess)
            self._begun = True

    def _advance(self, size: int) -> int:
        stream, at, data = self._unwritten[0]
        if size < len(data):
            self._unwritten[0] = stream, at, data[size:]
        else:
            size = len(data)
            del self._unwritten[0]
        self.sizes[stream] += size
        return size

    def _write_next(self) -> None:
        """Write as much of the oldest unwritten data as belongs in the present segment."""
        stream, at, data = self._unwritten[0]
        if self._descriptor is not None and not os.fstat(self._descriptor).st_nlink:  # someone deleted it
            self._end_segment()
        if self._descriptor is None:
            self._begin_segment()
        assert self._descriptor is not None
        if not self._segments and self._used + len(data) > self._capacity:
            self._capacity = self._head = min(self._head, self._room.look(self._descriptor)[0] // 256)
        if not (size := self._share_of(data)):
            self._end_segment()
            return
        if not self._over_limit and sum(self.sizes) + size > self._max_log:
            window = self._max_log - self._max_log // 4 - self._max_log // 8
            os.close(create_private(segments.limit_mark(self._paths.folder, self._max_log, window)))
            self._over_limit = True
        header, payload = RECORD.pack(stream, size, at), memoryview(data)[:size]
        written = os.writev(self._descriptor, (header, payload))
        self._advance(max(0, written - RECORD.size))
        self._used, self._records = self._used + size, self._records + 1
        self._at_line_start = data[size - 1] == ord("\n")
        if written < RECORD.size + size:  # nothing may follow a torn record
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if size < len(data) or self._records >= _RECORDS + 16 * self._segments:
            self._end_segment()

    def _share_of(self, data: bytes) -> int:
        """Say how much goes in this segment. Where it can, a segment ends with a line."""
        room = self._capacity - self._used
        if self._segments and not self._used and len(data) > 2 * self._max_log:
            room = len(data) - self._max_log  # all that is about to be cut goes in one segment
        if len(data) <= room:
            return len(data)
        if room <= 0:
            return 0
        return data.rfind(b"\n", 0, room) + 1 or (0 if self._used and self._at_line_start else room)

    def _begin_segment(self) -> None:
        self._used = self._records = 0
        if not self._begun or not any(self.sizes):
            self._descriptor = create_private(self._paths.head)
            self._begun = True
            return
        folder = self._paths.folder
        if self._attached and not self._has_folder:
            hold = create_private(segments.hold_mark(folder))
            try:
                write_all(hold, segments.new_hold())
            finally:
                os.close(hold)
        if self._has_folder and not os.path.isdir(folder):  # its marks went with it
            self._over_limit = False
        self._descriptor = create_private(segments.segment_path(folder, (self.sizes[0], self.sizes[1])))
        self._has_folder, self._segments = True, self._segments + 1
        disk, short = self._room.look(self._descriptor)
        if short:
            segments.cut_for_space(folder)
        self._short = os.path.exists(segments.short_mark(folder))
        grown = self._head if self._short else max(self._head, sum(self.sizes) // 16)
        self._capacity = max(1, min(self._largest, grown, disk // 128))
        while (self._over_limit or self._short) and self._owes_too_much(segments.trim(folder)):
            time.sleep(_READER_POLL_INTERVAL)

    def _owes_too_much(self, owed: segments.Owed) -> bool:
        """Say whether to wait for the attached reader. An array's reader may itself wait for another task."""
        if self.ending or (self._array and not self._short):
            return False
        most = self._capacity * 4 if self._short else _MOST_OWED.size
        return owed.size > most or owed.segments > _MOST_OWED.segments

    def _excess(self) -> int:
        return sum(len(data) for _, _, data in self._unwritten) - _UNWRITTEN

    def _must_wait(self) -> bool:
        """Say whether an attached reader would miss something if the disk were not waited for."""
        if self.ending and self._excess() <= 0:
            return False
        return self._attached and (
            not self._has_folder or os.path.exists(segments.hold_mark(self._paths.folder))
        )

    def _end_segment(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            with contextlib.suppress(OSError):
                os.close(descriptor)
