"""This package holds the interface that a device monitor implements, and Hirsel's own monitors."""

from hirsel.devices.changes import Change, MakeInstance, MakeVgpu, RemoveInstance, RemoveVgpu
from hirsel.devices.monitor import Fault, Forbidden, Monitor, Scan, Trouble
from hirsel.model.gpus.cards import Card, Finding, GpuProcess
from hirsel.model.gpus.partitions import Cut, MigInstance, MigProfile, Vgpu, VgpuType
from hirsel.model.gpus.pci import pci_address
from hirsel.model.gpus.vendors import Binding, Vendor

__all__ = [
    "Binding",
    "Card",
    "Change",
    "Cut",
    "Fault",
    "Finding",
    "Forbidden",
    "GpuProcess",
    "MakeInstance",
    "MakeVgpu",
    "MigInstance",
    "MigProfile",
    "Monitor",
    "RemoveInstance",
    "RemoveVgpu",
    "Scan",
    "Trouble",
    "Vendor",
    "Vgpu",
    "VgpuType",
    "pci_address",
]
