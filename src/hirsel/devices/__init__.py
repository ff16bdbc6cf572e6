"""Device monitors: the interface that a plugin implements, and the monitors that ship with Hirsel."""

from hirsel.devices.changes import Change, MakeInstance, MakeVgpu, RemoveInstance, RemoveVgpu
from hirsel.devices.monitor import Fault, Forbidden, Monitor, Scan, Trouble
from hirsel.model.cards import Card, Finding, GpuProcess
from hirsel.model.pci import pci_address
from hirsel.model.slices import Cut, MigInstance, MigProfile, Vgpu, VgpuType

__all__ = [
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
    "Vgpu",
    "VgpuType",
    "pci_address",
]
