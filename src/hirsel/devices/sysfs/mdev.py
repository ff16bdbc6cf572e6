"""The `mdev` monitor handles vGPUs that are mediated devices, on a card itself or on its SR-IOV functions."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hirsel.devices.changes import Change, MakeVgpu, RemoveVgpu
from hirsel.devices.monitor import Monitor, Scan, Trouble
from hirsel.devices.sysfs import files
from hirsel.devices.sysfs.descriptions import parse_type
from hirsel.model.gpus.cards import Card, Finding
from hirsel.model.gpus.partitions import Vgpu, VgpuType
from hirsel.model.text import counted

_TYPES = "mdev_supported_types"


class MdevMonitor(Monitor):
    """This monitor reads, makes and removes vGPUs through `class/mdev_bus` in sysfs."""

    def __init__(self, options: Any, seed: str) -> None:
        super().__init__(options, seed)
        self._parents: dict[str, list[Path]] = {}

    def scan(self) -> Scan:
        bus = files.top() / "class/mdev_bus"
        parents = (bus / address for address in files.addresses(bus))
        self._parents = files.by_card(parent for parent in parents if files.is_display(parent) is not False)
        found = Finding("ok", "mdev", f"{counted(len(self._parents), 'card')} with vGPU types")
        return Scan(tuple(self._parents), (found,) if self._parents else ())

    def read(self, key: str) -> Card:
        parents = self._parents[key]
        vgpus = tuple(
            Vgpu(uuid, kind.lower(), parent.name)
            for parent in parents
            for kind in files.names(parent / _TYPES)
            for uuid in files.names(parent / _TYPES / kind / "devices")
        )
        sriov = parents[0].name != key
        free = [parent for parent in parents if all(vgpu.address != parent.name for vgpu in vgpus)]
        # A card's free functions are alike, and each count is a call into the driver.
        folder = (free or parents)[0] / _TYPES
        types = [kind for name in files.names(folder) if (kind := _read_type(folder / name))]
        if sriov:  # each function takes one, and the limit is the type's however many functions there are
            whole = max((kind.memory_bytes or 0 for kind in types), default=0)
            types = [
                replace(
                    kind,
                    available=len(free) if kind.available else 0,
                    max_instances=kind.max_instances
                    or (whole // kind.memory_bytes if kind.memory_bytes else None),
                )
                for kind in types
            ]
        return replace(
            files.blank_card(self.seed, key, types),
            for_guests="mdev",
            vgpu_types=tuple(types),
            vgpus=vgpus,
            functions=tuple(parent.name for parent in free) if sriov else None,
            cut_problem=next(
                (files.write_problem(folder / name / "create") for name in files.names(folder)), None
            ),
        )

    def notes(self, card: Card) -> tuple[str, ...]:
        unsure = card.functions is not None and any(kind.max_instances is None for kind in card.vgpu_types)
        return ("does not say how many vGPUs it holds, so its counts may be too high",) * unsure

    def change(self, key: str, change: Change) -> None:
        if isinstance(change, RemoveVgpu):
            uuid = change.vgpu.device
            files.write(files.top() / "bus/mdev/devices" / uuid / "remove", "1", f"remove the vGPU {uuid}")
            return
        assert isinstance(change, MakeVgpu)
        vgpu = change.vgpu
        for folder in (parent / _TYPES for parent in self._parents[key] if parent.name == vgpu.address):
            for name in files.names(folder):
                if name.lower() == vgpu.type:
                    files.write(folder / name / "create", vgpu.device, f"make a vGPU of {vgpu.type}")
                    return
        raise Trouble(f"cannot make a vGPU of {vgpu.type}: {vgpu.address} does not have that type")


def _read_type(folder: Path) -> VgpuType | None:
    if files.read(folder / "device_api") not in (None, "vfio-pci"):
        return None
    kind = parse_type(folder.name.lower(), files.read(folder / "name"), files.read(folder / "description"))
    available = files.read(folder / "available_instances") or ""
    return replace(kind, available=int(available) if available.isdecimal() else 0)
