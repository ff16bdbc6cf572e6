"""This module reads the details of a card's vGPU types, which under vendor VFIO only NVML knows."""

from __future__ import annotations

import pynvml

from hirsel.devices.nvml.calls import optional
from hirsel.model.gpus.partitions import VgpuType


def supported_types(address: str) -> list[VgpuType]:
    """Return the card's types, or none where NVML is missing or does not know the card."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(address)
        return [
            VgpuType(
                id=f"nvidia-{number}",
                name=optional("nvmlVgpuTypeGetName", number),
                memory_bytes=optional("nvmlVgpuTypeGetFramebufferSize", number),
                heads=optional("nvmlVgpuTypeGetNumDisplayHeads", number),
                frame_rate_limit=optional("nvmlVgpuTypeGetFrameRateLimit", number),
                max_resolution="x".join(map(str, optional("nvmlVgpuTypeGetResolution", number) or ()))
                or None,
                max_instances=optional("nvmlVgpuTypeGetMaxInstances", handle, number),
            )
            for number in pynvml.nvmlDeviceGetSupportedVgpus(handle)
        ]
    except pynvml.NVMLError:
        return []
    finally:
        optional("nvmlShutdown")
