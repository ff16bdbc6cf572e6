"""This module reports a rank's progress to its launcher, through the file that HIRSEL_PROGRESS names."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time

LINE_BYTES = 192
_INTERVAL = 1.0


class Progress:
    """This keeps one line of JSON, `LINE_BYTES` long, written in place. A failure to write is ignored."""

    def __init__(self) -> None:
        self._path = os.environ.get("HIRSEL_PROGRESS")
        self._line: dict[str, float | None] = dict.fromkeys(("step", "reached", "committed", "resumed"))
        self._line |= {"stopped": False, "saves": 0, "saved_at": None}
        # What an earlier Checkpointer of this attempt has saved still counts.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError), open(self._path or "") as file:
            earlier = json.load(file)
            self._line |= {
                key: earlier[key] for key in ("committed", "resumed", "stopped", "saves", "saved_at")
            }
        self._lock = threading.Lock()  # commits are reported from the background
        self._quiet_until = 0.0

    def at(self, step: int) -> None:
        if self._path:
            self._line["step"] = self._line["reached"] = step
            if (now := time.monotonic()) >= self._quiet_until:
                self._quiet_until = now + _INTERVAL
                self.tell()

    def saved(self, step: int) -> None:
        """Report a commit. The count and the time let the pool know of those that it did not hear of."""
        self.tell(committed=step, saves=(self._line["saves"] or 0) + 1, saved_at=round(time.time(), 3))

    def tell(self, **fields: float | None) -> None:
        if not self._path:
            return
        with self._lock, contextlib.suppress(OSError):
            self._line.update(fields)
            line = json.dumps(self._line, separators=(",", ":")).ljust(LINE_BYTES - 1) + "\n"
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666)
            try:
                os.pwrite(descriptor, line.encode(), 0)
            finally:
                os.close(descriptor)
