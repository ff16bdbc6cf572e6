"""This module parses what drivers write about a vGPU type. Any part of it may be absent."""

from __future__ import annotations

import re

from hirsel.model.gpus.partitions import VgpuType
from hirsel.model.text import printable
from hirsel.model.units import GIB, MIB


def parse_type(id: str, name: str | None, description: str | None) -> VgpuType:
    """Parse `num_heads=4, frl_config=60, framebuffer=4096M, max_resolution=7680x4320, max_instance=8`."""
    pairs = dict(re.findall(r"([a-z_]+)\s*[=:]\s*([^,\s]+)", (description or "").lower()))

    def number(key: str) -> int | None:
        return int(pairs[key]) if re.fullmatch(r"[0-9]{1,9}", pairs.get(key, "")) else None

    size = re.fullmatch(r"([0-9]{1,9})([mg])i?b?", pairs.get("framebuffer", ""))
    resolution = re.fullmatch(r"[0-9]+x[0-9]+", pairs.get("max_resolution") or pairs.get("resolution", ""))
    return VgpuType(
        id=id,
        name=printable(name) if name else None,
        memory_bytes=int(size[1]) * (MIB if size[2] == "m" else GIB) if size else _size_in(name or ""),
        heads=number("num_heads"),
        frame_rate_limit=number("frl_config"),
        max_resolution=resolution[0] if resolution else None,
        max_instances=number("max_instance") or None,
    )


def parse_creatable(text: str) -> list[VgpuType]:
    """Parse lines such as `1150 : NVIDIA L40S-4Q`, under a header or not."""
    lines = re.findall(r"^[ \t]*([0-9]{1,9})[ \t]*:?(.*)$", text, re.MULTILINE)
    return [parse_type(f"nvidia-{number}", name.strip(), None) for number, name in lines if int(number)]


def _size_in(name: str) -> int | None:
    """Read the gigabytes in one of NVIDIA's names, such as `L40S-4Q`. A 0 is half of one."""
    match = re.search(r"-([0-9]{1,4})[ABCQ][0-9]?$", name)
    return (int(match[1]) * GIB or GIB // 2) if match else None
