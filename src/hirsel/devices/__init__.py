"""Device monitors: the interface that a plugin implements, and the monitors that ship with Hirsel."""

from hirsel.devices.monitor import Fault, Forbidden, Monitor, Scan, Trouble
from hirsel.devices.registry import check_settings
from hirsel.model.pci import pci_address

__all__ = ["Fault", "Forbidden", "Monitor", "Scan", "Trouble", "check_settings", "pci_address"]
