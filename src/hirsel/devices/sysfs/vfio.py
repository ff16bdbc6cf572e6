"""The `vfio` monitor handles cards bound to vfio-pci, and vGPUs under NVIDIA's vendor VFIO.

There each vGPU is a PCI function.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hirsel.devices.changes import Change, MakeVgpu, RemoveVgpu
from hirsel.devices.monitor import Monitor, Scan, Trouble
from hirsel.devices.sysfs import files
from hirsel.devices.sysfs.descriptions import parse_creatable
from hirsel.model.gpus.cards import Card, Finding
from hirsel.model.gpus.partitions import Vgpu, VgpuType
from hirsel.model.text import counted

_CURRENT, _CREATABLE = "nvidia/current_vgpu_type", "nvidia/creatable_vgpu_types"


class VfioMonitor(Monitor):
    """This monitor reads passthrough cards, and sets the vGPU type of each virtual function in sysfs."""

    def __init__(self, options: Any, seed: str) -> None:
        super().__init__(options, seed)
        self._functions: dict[str, list[Path]] = {}
        self._types: dict[str, dict[str, VgpuType]] = {}
        """This holds every type that each card has shown. The list in sysfs shrinks as a card fills."""

    def scan(self) -> Scan:
        pci = files.top() / "bus/pci"
        devices = (pci / "devices" / address for address in files.addresses(pci / "devices"))
        self._functions = files.by_card(device for device in devices if (device / _CURRENT).exists())
        bound = (pci / "devices" / address for address in files.addresses(pci / "drivers/vfio-pci"))
        whole = [each.name for each in bound if files.is_display(each) and not files.physical_function(each)]
        counts = ((len(self._functions), "with vGPU types"), (len(whole), "bound to vfio-pci"))
        found = tuple(
            Finding("ok", "vfio", f"{counted(count, 'card')} {how}") for count, how in counts if count
        )
        return Scan(tuple(sorted({*self._functions, *whole})), found)

    def read(self, key: str) -> Card:
        if key not in self._functions:
            return replace(files.blank_card(self.seed, key), for_guests="whole")
        current = {function: files.read(function / _CURRENT) for function in self._functions[key]}
        free = [function for function, number in current.items() if number == "0"]
        vgpus = tuple(
            Vgpu(function.name, f"nvidia-{number}", function.name)
            for function, number in current.items()
            if number and number != "0"
        )
        creatable = (
            {kind.id: kind for kind in parse_creatable(files.read(free[0] / _CREATABLE) or "")}
            if free
            else {}
        )
        known = self._known(key, creatable, empty=not vgpus)
        known |= {vgpu.type: VgpuType(id=vgpu.type) for vgpu in vgpus if vgpu.type not in known}
        types = [replace(kind, available=len(free) * (kind.id in creatable)) for kind in known.values()]
        return replace(
            files.blank_card(self.seed, key, types),
            for_guests="vendor",
            vgpu_types=tuple(types),
            vgpus=vgpus,
            functions=tuple(function.name for function in free),
            cut_problem=files.write_problem(self._functions[key][0] / _CURRENT),
        )

    def notes(self, card: Card) -> tuple[str, ...]:
        if any(kind.max_instances is None for kind in card.vgpu_types):
            return (
                "NVML does not say how many vGPUs it holds, so its counts may be too high until it is empty",
            )
        return ()

    def change(self, key: str, change: Change) -> None:
        assert isinstance(change, MakeVgpu | RemoveVgpu)
        vgpu, making = change.vgpu, isinstance(change, MakeVgpu)
        path, number = files.top() / "bus/pci/devices" / vgpu.device / _CURRENT, vgpu.type.rpartition("-")[2]
        purpose = f"make a vGPU of {vgpu.type}" if making else f"remove the vGPU {vgpu.device}"
        if files.read(path) != ("0" if making else number):
            raise Trouble(f"cannot {purpose}: {vgpu.device} is gone, or holds someone else's vGPU")
        files.write(path, number if making else "0", purpose)

    def _known(self, key: str, creatable: dict[str, VgpuType], empty: bool) -> dict[str, VgpuType]:
        if key not in self._types:
            from hirsel.devices.nvml.vgpu import supported_types

            self._types[key] = {kind.id: kind for kind in supported_types(key)}
        known = self._types[key]
        # An empty card lists the type that fills it, which gives the others' limits.
        whole = max((kind.memory_bytes or 0 for kind in creatable.values()), default=0) if empty else 0
        for listed in creatable.values():
            kind = known.setdefault(listed.id, listed)
            if whole and kind.memory_bytes and kind.max_instances is None:
                known[kind.id] = replace(kind, max_instances=whole // kind.memory_bytes)
        return dict(known)
