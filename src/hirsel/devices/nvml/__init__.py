"""The `nvml` monitor reads NVIDIA's cards through NVIDIA's own binding."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from hirsel.devices.changes import Change
from hirsel.devices.monitor import Monitor, Scan
from hirsel.devices.nvidia import NVIDIA
from hirsel.devices.nvml.xids import XidClasses
from hirsel.model.gpus.cards import Card

if TYPE_CHECKING:
    from hirsel.devices.nvml.driver import Driver


class NvmlMonitor(Monitor):
    """This monitor opens the driver on its first scan, and leaves the work to `Driver`."""

    options_type = XidClasses
    vendor = NVIDIA

    @cached_property
    def _driver(self) -> Driver:
        # The binding takes 50 ms to import, and checking a config does not need it.
        from hirsel.devices.nvml.driver import Driver

        return Driver(self.options)

    def scan(self) -> Scan:
        return self._driver.scan()

    def read(self, key: str) -> Card:
        return self._driver.read(int(key))

    def change(self, key: str, change: Change) -> None:
        self._driver.change(int(key), change)

    def notes(self, card: Card) -> tuple[str, ...]:
        return self._driver.notes(card.uuid)
