"""This module reads a rank's log from its segments: both streams together, in the order they were written."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from hirsel.home.log_segments import (
    EVERYTHING,
    RECORD,
    LogPaths,
    Offsets,
    acknowledge,
    list_segments,
    segment_path,
)
from hirsel.model.messages import LogChunk, LogRead
from hirsel.model.units import format_size

LONGEST_TAIL = 64 * 2**20
_MOST_PIECES = 10_000
_STREAMS = ("standard output", "standard error")


class _Segment(NamedTuple):
    path: str
    start: Offsets
    end: Offsets
    """This is where the next one starts, which is past its own end if the log was cut there."""


class _Record(NamedTuple):
    stream: int
    offset: int
    """This counts the bytes of its own stream before it."""
    size: int
    at: float
    order: int
    """This counts the bytes of both streams before it."""
    position: int
    """This is where its bytes are in the file."""


def read_log(paths: LogPaths, reads: Sequence[LogRead], budget: int, attached: bool) -> list[LogChunk]:
    """Answer the reads of one rank's streams. An `attached` reader has all that comes before them."""
    if attached:
        had = {read.stream: read.offset for read in reads}
        acknowledge(paths.folder, (had.get(0, EVERYTHING), had.get(1, EVERYTHING)))
    listing = list_segments(paths.folder)
    if not listing.starts and any(read.end for read in reads):
        os.stat(paths.head)  # a log that is gone altogether is an error
    starts = [(0, 0), *listing.starts]
    files = [paths.head, *(segment_path(paths.folder, start) for start in listing.starts)]
    segments = list(map(_Segment, files, starts, [*starts[1:], (EVERYTHING, EVERYTHING)]))
    cause = "the disk ran short" if listing.short else "the disk could not keep them"
    if listing.max_log and not listing.short:
        cause = f"the log passed max_log ({format_size(listing.max_log)})"
    streams = {read.stream: _Stream(read, _first_offset(segments, read), cause) for read in reads}
    more = _fill(segments, streams, budget)
    if attached and listing.held:  # it has to come back, to say that it has these bytes
        more |= any(streams[read.stream].offset > read.offset for read in reads)
    return [streams[read.stream].chunk(more) for read in reads]


class _Stream:
    """This gathers one stream's part of an answer, which is a run of bytes with no gap inside it."""

    def __init__(self, read: LogRead, offset: int, cause: str) -> None:
        self.end = EVERYTHING if read.end is None else read.end
        self.offset = self._first = offset
        self._name, self._cause = _STREAMS[read.stream], cause
        self._data = bytearray()
        self._pieces: list[tuple[int, float, int]] = []
        self._dropped = 0

    def skip_to(self, offset: int) -> bool:
        """Pass over bytes that are gone, and say whether this answer can go on."""
        if (gap := min(offset, self.end) - self.offset) > 0:
            if self._data:
                return False
            self._dropped += gap
            self.offset = self._first = self.offset + gap
        return True

    def add(self, record: _Record, data: bytes) -> None:
        self._pieces.append((record.order, record.at, len(data)))
        self._data += data
        self.offset += len(data)

    def chunk(self, more: bool) -> LogChunk:
        notice = None
        if self._dropped:
            notice = f"{format_size(self._dropped)} of {self._name} were dropped here, because {self._cause}"
        return LogChunk(self._first, bytes(self._data), pieces=self._pieces, dropped=notice, more=more)


def _fill(segments: Sequence[_Segment], streams: dict[int, _Stream], budget: int) -> bool:
    """Read on until the budget is spent or a gap follows, and say whether more can be read at once."""
    pieces = 0
    for segment in segments:
        wanted = {n: each for n, each in streams.items() if each.offset < min(segment.end[n], each.end)}
        if not all(each.skip_to(segment.start[number]) for number, each in wanted.items()):
            return True
        if not wanted or (file := _open(segment.path)) is None:
            continue
        with file:
            for record in _records(file, segment.start):
                stream = wanted.get(record.stream)
                if (
                    stream is None
                    or (size := min(record.offset + record.size, stream.end) - stream.offset) <= 0
                ):
                    continue
                if budget <= 0 or pieces >= _MOST_PIECES:
                    return True
                file.seek(record.position + stream.offset - record.offset)
                stream.add(record, data := file.read(min(size, budget)))
                budget, pieces = budget - len(data), pieces + 1
                if not budget and len(data) < size:
                    return True
    if os.path.lexists(segments[-1].path) or len(segments) == 1:
        return not all(each.skip_to(each.end) for each in streams.values() if each.end < EVERYTHING)
    return True  # the log has moved on since it was listed


def _open(path: str) -> BinaryIO | None:
    try:
        return open(path, "rb") if stat.S_ISREG(os.stat(path).st_mode) else None
    except FileNotFoundError:
        return None


def _records(file: BinaryIO, start: Offsets) -> Iterator[_Record]:
    """Yield a segment's records. The last is shortened if it is still being written, or never was in full."""
    offsets, position, length = list(start), 0, os.fstat(file.fileno()).st_size
    while position + RECORD.size < length:
        file.seek(position)
        stream, size, at = RECORD.unpack(file.read(RECORD.size).ljust(RECORD.size, b"\0"))
        if stream > 1 or not size or not 0 <= at < 2**36:  # as a power cut may leave it
            return
        position += RECORD.size
        size = min(size, length - position)
        yield _Record(stream, offsets[stream], size, at, offsets[0] + offsets[1], position)
        offsets[stream] += size
        position += size


def _first_offset(segments: Sequence[_Segment], read: LogRead) -> int:
    """Return where a read begins. For a `tail`, that is found by counting its stream's lines from the end."""
    if read.tail is None:
        return read.offset
    lines, floor, end = read.tail, read.offset, None
    for segment in reversed(segments):
        if segment.end[read.stream] <= floor:
            break
        if segment.start[read.stream] == segment.end[read.stream] or (file := _open(segment.path)) is None:
            continue
        with file:
            records = [record for record in _records(file, segment.start) if record.stream == read.stream]
            for record in reversed(records):
                if end is None:
                    end = record.offset + record.size
                    if not lines:
                        return end
                    floor = max(floor, end - min(read.tail_bytes or LONGEST_TAIL, LONGEST_TAIL))
                if record.offset + record.size <= floor:
                    return floor
                file.seek(record.position)
                data = file.read(min(record.size, end - 1 - record.offset))  # a last newline begins no line
                at = len(data)
                while (at := data.rfind(b"\n", 0, at)) >= 0:
                    lines -= 1
                    if not lines:
                        return max(floor, record.offset + at + 1)
    return floor
