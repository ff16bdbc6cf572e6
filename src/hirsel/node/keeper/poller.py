"""Descriptors that the keeper's loop waits on for others, each with what to call when it is ready."""

from __future__ import annotations

import select
from collections.abc import Callable


class Watch:
    def __init__(self) -> None:
        self._entries: dict[int, tuple[int, Callable[[], None]]] = {}

    def set(self, descriptor: int, call: Callable[[], None], read: bool = True, write: bool = False) -> None:
        """Calls may be spurious, so the descriptor must not block."""
        if mask := select.POLLIN * read | select.POLLOUT * write:
            self._entries[descriptor] = mask, call
        else:
            self.forget(descriptor)

    def forget(self, descriptor: int) -> None:
        self._entries.pop(descriptor, None)

    def masks(self) -> list[tuple[int, int]]:
        return [(descriptor, mask) for descriptor, (mask, _) in self._entries.items()]

    def tell(self, descriptor: int) -> None:
        if entry := self._entries.get(descriptor):
            entry[1]()
