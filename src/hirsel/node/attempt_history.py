"""A node remembers its recent attempts, so that a store which went back in time can learn what it missed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from hirsel.home.high_water import HighWaterFile
from hirsel.home.layout import Home
from hirsel.model import messages as m
from hirsel.node.launch import protocol

_FILE_BYTES = 8 * 2**20
"""The history is this file and the one before it, which together hold some 40,000 tasks or more."""
_Entry = m.Ordered | m.Started | m.Ended
_decode = msgspec.msgpack.Decoder(list[_Entry]).decode


class AttemptHistory:
    """The history holds the orders that the agent passed on, their outcomes, and whose orders they were.

    A failed write is let pass, as the job that it concerns is then only held for an administrator.
    """

    def __init__(self, home: Home) -> None:
        self._path, self._high_water = home.attempt_history, HighWaterFile(home.node_high_water)
        self._file: int | None = None
        self._size = 0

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
        try:
            if self._file is None or self._size > _FILE_BYTES:
                self._file = self._open()
            if os.write(self._file, data) < len(data):
                self._close()
            self._size += len(data)
        except OSError:
            self._close()

    def _open(self) -> int:
        """Begin a new file if the last is full, or else cut off any entry that was torn."""
        self._close()
        if self._size > _FILE_BYTES:
            self._size = 0
            os.replace(self._path, self._path + ".1")
        self._size = sum(protocol.HEADER + len(frame) for frame in _frames(self._path))
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self._path, self._size)
        return os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def _close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                os.close(self._file)
            self._file = None


def _frames(path: str) -> list[bytes]:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return protocol.take_frames(bytearray(file.read()))
    return []


def _entries(path: str) -> Iterator[_Entry]:
    for frame in _frames(path):
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            yield from _decode(frame)
