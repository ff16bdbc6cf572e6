"""This module holds a node's choice of monitors and cards."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

HIDDEN_BY_VARIABLE = "the pool was started with CUDA_VISIBLE_DEVICES="
"""A node gives this as the reason why it does not offer a card, and follows it with the variable's value."""


class DeviceSettings(Struct, frozen=True, kw_only=True):
    """This is the part of a node's config that the probe carries out."""

    monitors: tuple[str, ...] | None = None
    """Entry point names. `None` tries every monitor of real hardware."""
    options: dict[str, dict[str, Any]] = {}
    """Each monitor's own table of the config, by the monitor's name."""
    offer: tuple[str, ...] | None = None
    """The cards to offer, each by index, UUID, UUID prefix or PCI address. `None` offers all."""
    keep_back: tuple[str, ...] = ()
    deadline: float = 10.0
    """Seconds that one call to a monitor may take."""


def warns_of_choice(level: str, subject: str) -> bool:
    """Say whether a finding is a warning about which cards the config or CUDA_VISIBLE_DEVICES names."""
    return level == "warning" and (subject.startswith("[node] ") or subject == "CUDA_VISIBLE_DEVICES")
