"""This module puts PCI addresses in the one form that reports are merged by, which is that of sysfs."""

from __future__ import annotations

import re

_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(\.[0-7])?")


def pci_address(text: str) -> str | None:
    """Return `0000:00:1e.0` for NVML's `00000000:00:1E.0` or lspci's `00:1e.0`, and else `None`."""
    match = _ADDRESS.fullmatch(text.strip().lower())
    if not match:
        return None
    domain, slot, function = match.groups()
    return f"{int(domain or '0', 16):04x}:{slot}{function or '.0'}"
