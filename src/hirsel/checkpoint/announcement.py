"""This module tells the pool's keeper that this process may save on SIGTERM, so its helpers are spared.

It does so by locking the byte at its own pid in the file that HIRSEL_SAVERS_LOCK names. A forked child
does not inherit such a lock, and the lock goes when the process does.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os

_open: set[Announcement] = set()


class Announcement:
    """This is one `Checkpointer`'s share in the lock, which is held until the last is withdrawn."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        _open.add(self)
        _set_lock(fcntl.LOCK_EX | fcntl.LOCK_NB)

    def withdraw(self) -> None:
        _open.discard(self)
        if not any(other._pid == os.getpid() for other in list(_open)):
            _set_lock(fcntl.LOCK_UN)


def _set_lock(operation: int) -> None:
    if path := os.environ.get("HIRSEL_SAVERS_LOCK"):
        with contextlib.suppress(OSError):  # then every process is signalled at once
            fcntl.lockf(_descriptor(path), operation, 1, os.getpid())


@functools.cache
def _descriptor(path: str) -> int:
    """Open the file once and for good, since closing any descriptor of it drops the process's locks."""
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
