"""This module starts the threads on which a client waits for the pool or for its input."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    """Start a daemon thread that blocks every signal, so that each one wakes the main thread."""
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:  # blocking runs the handlers of earlier signals, and they may raise
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return thread
