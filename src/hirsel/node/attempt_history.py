"""A node remembers its recent attempts, so that a store which went back in time can learn what it missed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

import msgspec

from hirsel.home.high_water import HighWaterFile
from hirsel.home.layout import Home
from hirsel.model import messages as m
from hirsel.node.launch import protocol

_FILE_BYTES = 8 * 2**20
"""The history is this file and the one before it, which together hold some 40,000 tasks or more."""
_RESERVE = 2**17
"""The file has at least this much room set aside, so that some 600 more tasks fit once the disk is full."""
_Entry = m.Ordered | m.Started | m.Ended
_decode = msgspec.msgpack.Decoder(list[_Entry]).decode


class AttemptHistory:
    """The history holds the orders that the agent passed on, their outcomes, and whose orders they were.

    A write beyond the reserve may fail. That is let pass, as its job is then only held for an administrator.
    """

    def __init__(self, home: Home) -> None:
        self._path, self._high_water = home.attempt_history, HighWaterFile(home.node_high_water)
        self._file: int | None = None
        self._size = self._reserved_to = 0

    @property
    def high_water(self) -> m.HighWater:
        return self._high_water.mark

    def obey(self, generation: int) -> None:
        """From now on, refuse the controllers of earlier generations."""
        if generation != self.high_water.generation:
            self._high_water.write(m.HighWater(generation, self.high_water.job))

    def note_orders(self, orders: Iterable[m.Order]) -> None:
        if ordered := [m.Ordered.of(order) for order in orders if isinstance(order, m.Start)]:
            self._append(ordered)
            self._high_water.advance(
                max(each.job for each in ordered), max(each.tasks[-1][0] for each in ordered)
            )

    def note_reports(self, news: Iterable[m.News]) -> None:
        if reports := [each for each in news if isinstance(each, m.Started | m.Ended)]:
            self._append(reports)

    def recount(self, held: Sequence[m.Ordered]) -> m.Recounted:
        """Return all that is remembered, and the orders of the attempts that the keepers hold now."""
        entries = [*_entries(self._path + ".1"), *_entries(self._path)]
        ordered = [each for each in entries if isinstance(each, m.Ordered)]
        return m.Recounted([*ordered, *held], [each for each in entries if not isinstance(each, m.Ordered)])

    def _append(self, entries: Sequence[_Entry]) -> None:
        data = protocol.frame(entries)
        with contextlib.suppress(OSError):
            if self._file is None or self._size > _FILE_BYTES:
                self._file = self._open()
            if os.pwrite(self._file, data, self._size) == len(data):  # the next overwrites one that is torn
                self._size += len(data)
            if self._reserved_to < self._size + _RESERVE:
                os.posix_fallocate(self._file, self._size, 2 * _RESERVE)
                self._reserved_to = self._size + 2 * _RESERVE

    def _open(self) -> int:
        """Begin a new file if the last is full, or else go on after its last whole entry."""
        self._close()
        if self._size > _FILE_BYTES:
            self._size = 0
            os.replace(self._path, self._path + ".1")
        self._size = self._reserved_to = sum(protocol.HEADER + len(frame) for frame in _frames(self._path))
        return os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)

    def _close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                os.close(self._file)
            self._file = None


def _frames(path: str) -> list[bytes]:
    """Return the frames that come before the reserve, whose zeros read as empty ones."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return list(takewhile(len, protocol.take_frames(bytearray(file.read()))))
    return []


def _entries(path: str) -> Iterator[_Entry]:
    for frame in _frames(path):
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            yield from _decode(frame)
