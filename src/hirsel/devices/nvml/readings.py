"""This module reads one card through its NVML handle, with a fallback wherever drivers and cards differ."""

from __future__ import annotations

import os
import re
from typing import Any, Literal

import pynvml
from msgspec import Struct

from hirsel.devices.nvml.calls import optional
from hirsel.devices.nvml.mig import Geometry, Placed
from hirsel.devices.nvml.processes import read_processes, with_utilization
from hirsel.model.gpus.cards import Card, GpuProcess
from hirsel.model.gpus.partitions import MigInstance
from hirsel.model.gpus.pci import pci_address

_COMPUTE_MODES: dict[int, Literal["exclusive", "prohibited"]] = {
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_THREAD: "exclusive",
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive",
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
}


class Identity(Struct, frozen=True):
    """This is what does not change while the driver is open, and so is read once."""

    uuid: str
    model: str
    pci_address: str | None
    linked_addresses: frozenset[str]
    on_switch: bool
    numa_node: bool
    """The operating system manages the card's memory, as on a GH200."""

    def is_linked_to(self, other: Identity) -> bool:
        if other.uuid == self.uuid:
            return False
        return other.pci_address in self.linked_addresses or (self.on_switch and other.on_switch)


class Memory(Struct, frozen=True):
    total_bytes: int
    reserved_bytes: int = 0
    used_bytes: int | None = None
    integrated: bool = False


def read_identity(handle: Any, uuid: str) -> Identity:
    linked: set[str] = set()
    on_switch = False
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not optional("nvmlDeviceGetNvLinkState", handle, link):
            continue
        far_end = optional("nvmlDeviceGetNvLinkRemoteDeviceType", handle, link)
        if far_end == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            on_switch = True
        elif address := _address(optional("nvmlDeviceGetNvLinkRemotePciInfo", handle, link)):
            linked.add(address)
    return Identity(
        uuid=uuid,
        model=_model(handle),
        pci_address=_address(optional("nvmlDeviceGetPciInfo", handle)),
        linked_addresses=frozenset(linked),
        on_switch=on_switch,
        numa_node=_is_numa_node(handle),
    )


def _is_numa_node(handle: Any) -> bool:
    node = optional("nvmlDeviceGetNumaNodeId", handle)
    return node is not None and 0 <= node < 2**31


def read_card(handle: Any, identity: Identity, geometry: Geometry | None) -> Card:
    """Read one card. A card in MIG mode has a `geometry`."""
    mig_mode, placed = geometry is not None, geometry.placed() if geometry else None
    profiles = geometry.profiles.values() if geometry and placed is not None else ()
    instances, processes = _instances(handle, placed or []) if mig_mode else ((), read_processes(handle))
    memory = _memory(handle, mig_mode, processes)
    if not memory.total_bytes:
        memory = Memory(sum(instance.memory_bytes for instance in instances))
    rates = None if mig_mode else optional("nvmlDeviceGetUtilizationRates", handle)
    compute_mode = None if mig_mode else optional("nvmlDeviceGetComputeMode", handle)
    utilization = None if rates is None else rates.gpu
    return Card(
        uuid=identity.uuid,
        model=identity.model,
        pci_address=identity.pci_address,
        memory_bytes=max([memory.total_bytes - memory.reserved_bytes, *(p.memory_bytes for p in profiles)]),
        total_bytes=memory.total_bytes,
        used_bytes=memory.used_bytes,
        utilization=utilization,
        temperature_celsius=_temperature(handle),
        power_watts=_watts(optional("nvmlDeviceGetPowerUsage", handle)),
        power_limit_watts=_watts(optional("nvmlDeviceGetEnforcedPowerLimit", handle)),
        mig_mode=mig_mode,
        instances=instances,
        mig_profiles=tuple(profiles),
        cuts=tuple(each.cut for each in placed or ()),
        processes=(processes or ()) if mig_mode else with_utilization(handle, processes or (), utilization),
        compute_mode="default" if compute_mode is None else _COMPUTE_MODES.get(compute_mode, "default"),
        integrated=memory.integrated,
        keeps_pages=identity.numa_node,
        process_list="none" if processes is None else "complete",
    )


def _model(handle: Any) -> str:
    try:
        return optional("nvmlDeviceGetName", handle) or "NVIDIA GPU"
    except UnicodeDecodeError:
        return "NVIDIA GPU"


def _address(pci_info: Any) -> str | None:
    return None if pci_info is None else pci_address(pci_info.busId)


def _memory(handle: Any, mig_mode: bool, processes: tuple[GpuProcess, ...] | None) -> Memory:
    if (info := optional("nvmlDeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2)) is not None:
        # NVIDIA's headers differ on whether `used` includes the reserve, but agree on `free`.
        return Memory(info.total, info.reserved, max(info.total - info.reserved - info.free, 0))
    try:
        info = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if mig_mode and error.value in (pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_NOT_SUPPORTED):
            return Memory(0)  # the totals of a card in MIG mode need privilege
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        sizes = [process.memory_bytes for process in processes or ()]
        used = None if processes is None or None in sizes else sum(size or 0 for size in sizes)
        return Memory(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 0, used, integrated=True)
    return Memory(info.total, 0, info.used)  # `used` may include the reserve, which no process then holds


def _temperature(handle: Any) -> int | None:
    for function in ("nvmlDeviceGetTemperature", "nvmlDeviceGetTemperatureV"):
        if (celsius := optional(function, handle, pynvml.NVML_TEMPERATURE_GPU)) is not None:
            return int(celsius)
    return None


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def _instances(
    handle: Any, placed: list[Placed]
) -> tuple[tuple[MigInstance, ...], tuple[GpuProcess, ...] | None]:
    instances: list[MigInstance] = []
    lists: list[tuple[GpuProcess, ...] | None] = []
    for slot in range(optional("nvmlDeviceGetMaxMigDeviceCount", handle) or 0):
        if (device := optional("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot)) is None:
            continue
        uuid, memory = optional("nvmlDeviceGetUUID", device), optional("nvmlDeviceGetMemoryInfo", device)
        lists.append(read_processes(device, uuid))
        # The profile is taken from the name, because asking for the GPU instance needs privilege.
        profile = re.search(r"MIG (\S+)$", _model(device))
        within = optional("nvmlDeviceGetGpuInstanceId", device) if placed else None
        cut = next((each.cut for each in placed if each.id == within), None)
        if uuid and memory is not None:
            name = profile[1].lower() if profile else "mig"
            if cut and not re.match(r"[0-9]+c\.", name):  # it fills its cut, whatever this driver calls it
                name = cut.profile
            instances.append(MigInstance(uuid, name, memory.total, cut.start if cut else None))
    processes = tuple(process for listed in lists for process in listed or ())
    return tuple(instances), None if None in lists and not processes else processes
