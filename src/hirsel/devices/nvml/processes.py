"""This module reads the processes on a card or a MIG instance, with their memory and their utilisation."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from hirsel.devices.nvml.calls import optional
from hirsel.model.gpus.cards import GpuProcess


def read_processes(handle: Any, instance: str | None = None) -> tuple[GpuProcess, ...] | None:
    """Return the processes in order of pid, or `None` if the driver cannot list those that compute."""
    computing, drawing = _sizes(handle, "Compute"), _sizes(handle, "Graphics") or {}
    if computing is None:
        return None
    return tuple(
        GpuProcess(
            pid=pid,
            memory_bytes=size,
            graphics=pid not in computing,
            also_graphics=pid in computing and pid in drawing,
            instance=instance,
        )
        # A process that both draws and computes is in both lists, with the same memory.
        for pid, size in sorted((drawing | computing).items())
    )


def with_utilization(
    handle: Any, processes: tuple[GpuProcess, ...], card_utilization: int | None
) -> tuple[GpuProcess, ...]:
    """Add each process's utilisation, where the driver's samples tell it.

    The driver samples only busy processes. So one with no sample is idle, provided that there are samples
    to explain the card's own utilisation, and that all of them belong to listed processes.
    """
    if not processes or not card_utilization:
        return processes
    # A time of 0 asks for every sample that the driver still has.
    samples = optional("nvmlDeviceGetProcessUtilization", handle, 0) or ()
    newest_last = sorted(samples, key=lambda sample: sample.timeStamp)
    sampled = {sample.pid: min(sample.smUtil, 100) for sample in newest_last}
    busy = {pid for pid, percent in sampled.items() if percent}
    if not busy:
        return processes
    unsampled = 0 if busy <= {each.pid for each in processes} else None
    return tuple(replace(each, utilization=sampled.get(each.pid, unsampled)) for each in processes)


def _sizes(handle: Any, kind: str) -> dict[int, int | None] | None:
    for version in ("v3", "v2"):
        if (entries := optional(f"nvmlDeviceGet{kind}RunningProcesses_{version}", handle)) is not None:
            # A CUDA context is never empty, so 0 bytes, which a container may be told, is no reading.
            unknown = (None, 0) if kind == "Compute" else (None,)
            return {x.pid: None if x.usedGpuMemory in unknown else x.usedGpuMemory for x in entries}
    return None
