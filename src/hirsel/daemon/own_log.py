"""This module bounds Hirsel's own log, both in how fast it grows and in its size."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections import Counter
from collections.abc import Callable

LONGEST = 10 * 2**20
_REPEATS, _PERIOD = 10, 60.0
_MOST_RECORDS = 1000
"""This many warnings and errors are written in a period, however much they differ."""


class RepeatFilter(logging.Filter):
    """This filter passes a few of each warning or error in a minute, and then says how many it left out."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock, self._ends_at = clock, 0.0
        self._counts = Counter[object]()
        self._passed = self._left_out = 0

    def filter(self, record: logging.LogRecord) -> bool:
        if self._clock() >= self._ends_at:
            if self._left_out:
                record.msg = f"({self._left_out:,} repeated messages were left out before this) {record.msg}"
            self._ends_at, self._passed, self._left_out = self._clock() + _PERIOD, 0, 0
            self._counts.clear()
        if record.levelno < logging.WARNING:
            return True
        key = record.name, record.lineno, record.exc_info[0] if record.exc_info else record.getMessage()
        if self._passed >= _MOST_RECORDS or self._counts[key] >= _REPEATS:
            self._left_out += 1
            return False
        self._passed += 1
        self._counts[key] += 1
        return True


def rotate(path: str) -> None:
    """Move a long log's end to a second file. It is copied, since keepers have the log itself open."""
    with contextlib.suppress(OSError):
        if (size := os.path.getsize(path)) > LONGEST:
            with contextlib.suppress(OSError), open(path, "rb") as log, open(path + ".1", "wb") as earlier:
                log.seek(size - LONGEST)
                earlier.write(log.read(LONGEST))
            os.truncate(path, 0)
