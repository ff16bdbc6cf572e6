"""Turns SIGTERM into a flag, for as long as a loop is there to look at it."""

from __future__ import annotations

import os
import signal
import threading
from typing import Any, ClassVar


class StopFlag:
    _watching: ClassVar[list[StopFlag]] = []
    _displaced: ClassVar[Any] = None
    _pid = 0

    def __init__(self) -> None:
        self.raised = self._answered = False

    def watch(self) -> None:
        """Only the main thread can take signals. Elsewhere SIGTERM does what it did before."""
        if self in self._watching or threading.current_thread() is not threading.main_thread():
            return
        if not self._watching:
            StopFlag._pid = os.getpid()
            StopFlag._displaced = signal.signal(signal.SIGTERM, self._on_signal) or signal.SIG_DFL
        self._watching.append(self)

    @classmethod
    def _on_signal(cls, number: int, _: object) -> None:
        if os.getpid() != cls._pid:  # a forked worker, which nobody would stop otherwise
            signal.signal(number, cls._displaced)
            signal.raise_signal(number)
            return
        for flag in cls._watching:
            flag.raised = True

    def answer(self) -> None:
        """The program is on its way out, as was asked."""
        self._answered = True

    def unwatch(self) -> None:
        """A signal that came too late for the loop is passed on."""
        if self not in self._watching or threading.current_thread() is not threading.main_thread():
            return
        self._watching.remove(self)
        if not self._watching and signal.getsignal(signal.SIGTERM) == self._on_signal:
            signal.signal(signal.SIGTERM, self._displaced)
        unanswered, self.raised, self._answered = self.raised and not self._answered, False, False
        if unanswered and not self._watching:
            signal.raise_signal(signal.SIGTERM)
