"""This module turns Ctrl-C, SIGTERM and SIGHUP into one exception, and keeps it out of cleanup code."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    """While this context is open, the first signal raises `KeyboardInterrupt`. Later ones are ignored."""

    def __init__(self) -> None:
        self._depth = 0
        self._received = self._raised = False

    def __enter__(self) -> Interrupts:
        caught = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        self._before = {number: signal.signal(number, self._receive) for number in caught}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """A signal that arrives within this block takes effect at the block's end."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self._raise_if_due()

    def _receive(self, *_: object) -> None:
        self._received = True
        self._raise_if_due()

    def _raise_if_due(self) -> None:
        if self._received and not self._raised and not self._depth:
            self._raised = True
            raise KeyboardInterrupt
