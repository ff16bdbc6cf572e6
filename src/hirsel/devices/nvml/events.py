"""This module collects the XIDs that the driver raises on the cards that are watched."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any

import pynvml

from hirsel.devices.nvml.calls import optional

_MOST_AT_ONCE = 1000  # a storm of XIDs must not look like a hang


class XidWatch:
    """This class owns an NVML event set, and knows which card each event comes from."""

    def __init__(self) -> None:
        self._events = optional("nvmlEventSetCreate")
        # An event names its card by handle. Asking that card for its UUID would fail once it is lost.
        self._uuids: dict[int | None, str] = {}

    def watch(self, handle: Any, uuid: str) -> bool:
        """Begin to watch a card, and say whether its XIDs will be seen."""
        if self._events is None:
            return False
        try:
            pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, self._events)
        except pynvml.NVMLError:
            return False
        self._uuids[_address(handle)] = uuid
        return True

    def drain(self) -> Iterator[tuple[str, int]]:
        """Yield the UUID and XID of each event since the last call."""
        for _ in range(_MOST_AT_ONCE if self._uuids else 0):
            try:
                event = pynvml.nvmlEventSetWait(self._events, 0)
            except pynvml.NVMLError:
                return  # none is left; or a card is lost, which reading it will show
            uuid = self._uuids.get(_address(event.device))
            if uuid and event.eventType == pynvml.nvmlEventTypeXidCriticalError:
                yield uuid, event.eventData


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
