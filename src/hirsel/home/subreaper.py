"""For a process that answers for all that it starts: the keeper, a DVM's warden, a Slurm node's lodger."""

from __future__ import annotations

import ctypes
import os
import signal

_PR_SET_CHILD_SUBREAPER = 36


def become_subreaper() -> None:
    """From now on, every orphan among its descendants becomes its child."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def signal_pipe(*numbers: int) -> int:
    """A descriptor that gives each of these signals as one byte, in place of its usual effect."""
    woken, ring = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(ring, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    return woken
