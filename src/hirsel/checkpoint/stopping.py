"""This module turns SIGTERM into a flag, for as long as a loop is there to look at it."""

from __future__ import annotations

import os
import signal
import sys
import threading
from typing import Any, ClassVar

_TRACEBACK_DELAY = 1.0
"""A signal is held back this many seconds when a loop is left early, since an exception may be on its way."""


class StopFlag:
    """This is one `Checkpointer`'s record of SIGTERM. All the flags of a process share one handler."""

    _watching: ClassVar[list[StopFlag]] = []
    _previous_handler: ClassVar[Any] = None
    _pid = 0

    def __init__(self) -> None:
        self.raised = self._answered = False
        self._delayed_signal: threading.Timer | None = None

    @property
    def pending(self) -> bool:
        """Say whether a signal has come that the loop did not act on, and that will end the program."""
        return (self.raised and not self._answered) or bool(
            self._delayed_signal and self._delayed_signal.is_alive()
        )

    def watch(self) -> None:
        """Catch SIGTERM. Only the main thread can, so elsewhere the signal does what it did before."""
        if self in self._watching or threading.current_thread() is not threading.main_thread():
            return
        if not self._watching:
            StopFlag._pid = os.getpid()
            StopFlag._previous_handler = signal.signal(signal.SIGTERM, self._on_signal) or signal.SIG_DFL
        self._watching.append(self)
        self.hold()

    @classmethod
    def _on_signal(cls, number: int, _: object) -> None:
        if os.getpid() != cls._pid:  # a forked worker, which nobody would stop otherwise
            signal.signal(number, cls._previous_handler)
            signal.raise_signal(number)
            return
        for flag in cls._watching:
            flag.raised = True
        # Slurm and torchrun signal a DataLoader's workers too, and PyTorch would then raise in mid-step.
        if str(getattr(signal.getsignal(signal.SIGCHLD), "__module__", "")).startswith("torch."):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def answer(self) -> None:
        """Record that the program is exiting in answer to the signal, which then need not be raised again."""
        self._answered = True

    def hold(self) -> None:
        """Take back a signal that was about to be passed on."""
        if self._delayed_signal:
            self.raised = self.raised or self._delayed_signal.is_alive()
            self._delayed_signal.cancel()
            self._delayed_signal = None

    def unwatch(self, delayed: bool = False) -> None:
        """Pass on a signal that came too late for the loop, at once or after time for a traceback."""
        if threading.current_thread() is not threading.main_thread():
            return
        self.hold()
        if self in self._watching:
            self._watching.remove(self)
            if not self._watching and signal.getsignal(signal.SIGTERM) == self._on_signal:
                signal.signal(signal.SIGTERM, self._previous_handler)
        unanswered, self.raised, self._answered = self.pending, False, False
        if not unanswered or self._watching:
            return
        if delayed:
            self._delayed_signal = threading.Timer(_TRACEBACK_DELAY, _pass_on)
            self._delayed_signal.daemon = True
            self._delayed_signal.start()
        else:
            signal.raise_signal(signal.SIGTERM)


def print_error(error: BaseException | None) -> None:
    """Print an exception that SIGTERM would keep from reaching the top of the program."""
    if isinstance(error, Exception):
        sys.excepthook(type(error), error, error.__traceback__)
        sys.stderr.flush()


def _pass_on() -> None:
    """Raise the delayed SIGTERM.

    First print the exception that ended the loop, since a slow `finally` or `__exit__` may still hold it up.
    """
    try:
        handled: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
        print_error(handled[1] if isinstance(handled, tuple) else handled)  # a tuple before Python 3.12
    finally:
        os.kill(os.getpid(), signal.SIGTERM)
