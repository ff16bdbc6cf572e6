"""This module lets parts of the keeper have its loop wait on their descriptors."""

from __future__ import annotations

import select
from collections.abc import Callable


class Poller:
    """This table holds descriptors for the keeper's loop to poll, each with what to call when it is ready."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[int, Callable[[], object]]] = {}

    def set(
        self, descriptor: int, call: Callable[[], object], read: bool = True, write: bool = False
    ) -> None:
        """Watch a descriptor. Calls may be spurious, so it must not block."""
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
