"""This module keeps, outside the store, how far a pool's ids have got. So a store that went back is known."""

from __future__ import annotations

import contextlib
import os

from hirsel.model.messages import HighWater

_LINE = b"%20d %20d %20d\n"


class HighWaterFile:
    """This file holds one `HighWater`, and is overwritten in place, at the cost of one system call.

    It is not flushed, and a failed write is let pass: a mark that lags claims nothing false.
    """

    def __init__(self, path: str) -> None:
        self._path, self.mark = path, HighWater()
        self._file: int | None = None
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            generation, job, ticket = map(int, file.read(100).split())
            self.mark = HighWater(generation, job, ticket)

    def advance(self, job: int, ticket: int) -> None:
        mark = self.mark
        if job > mark.job or ticket > mark.ticket:
            self.write(HighWater(mark.generation, max(job, mark.job), max(ticket, mark.ticket)))

    def write(self, mark: HighWater) -> None:
        self.mark = mark
        with contextlib.suppress(OSError):
            if self._file is None:
                self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            os.pwrite(self._file, _LINE % (mark.generation, mark.job, mark.ticket), 0)

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None
