"""This module watches the pipes of all ranks as one descriptor of the keeper's loop."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import time
from collections.abc import Callable

from hirsel.node.keeper.poller import Poller

_AT_ONCE = 16
"""The loop turns to its orders and deadlines after this many reads."""
_MOST_WIDE = 16
"""No more pipes are enlarged, since once a user's pipes hold 64 MiB, Linux makes their new ones tiny."""
_GATHER = 0.0002
"""The loop pauses this long while a flood trickles in, since small reads would take a whole core."""


class Pipes:
    """Pipes are served in the order that they became readable, which `epoll` keeps and `poll` does not."""

    def __init__(self, poller: Poller) -> None:
        self._epoll = select.epoll()
        self._calls: dict[int, Callable[[], None]] = {}
        self._wide: set[int] = set()
        self.trickling = False
        """A rank that writes without pause has just given a small read."""
        poller.set(self._epoll.fileno(), self._serve)

    def set(self, descriptor: int, call: Callable[[], None]) -> None:
        if descriptor not in self._calls:
            self._epoll.register(descriptor, select.EPOLLIN)
        self._calls[descriptor] = call

    def forget(self, descriptor: int) -> None:
        if self._calls.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    def widen(self, descriptor: int, size: int) -> bool:
        """Enlarge a pipe, unless too many are enlarged already. A terminal keeps its size."""
        if len(self._wide) >= _MOST_WIDE:
            return False
        self._wide.add(descriptor)
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, size)
        return True

    def close(self, descriptor: int) -> None:
        self.forget(descriptor)
        self._wide.discard(descriptor)
        os.close(descriptor)

    def _serve(self) -> None:
        for descriptor, _ in self._epoll.poll(0, _AT_ONCE):
            if call := self._calls.get(descriptor):
                call()
        if self.trickling:
            self.trickling = False
            time.sleep(_GATHER)
