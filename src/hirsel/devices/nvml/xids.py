"""This module says whose fault an XID is. Published catalogues disagree, so the config has the last word."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

from hirsel.devices.monitor import RESET_ADVICE, Fault

Xids = tuple[Annotated[int, Meta(ge=0)], ...]

_MEANINGS = {48: "a double-bit ECC error", 79: "the card fell off the bus", 95: "an uncontained ECC error"}
_NEED_REBOOT = {79}


def _xids(spans: str) -> tuple[int, ...]:
    ends = (span.split("-") for span in spans.split())
    return tuple(xid for each in ends for xid in range(int(each[0]), int(each[-1]) + 1))


# NVIDIA's catalogue says to restart the application for these, or its device plugin blames the application.
_APPLICATION = _xids("8 11 13 25 31 32 39-41 43 45 60 68-72 75-77 80 82-86 88 89 94 96-105 109 126-135 139")
# The catalogue says to ignore these.
_HARMLESS = _xids("37 38 44 63 66 67 92 93 106 107 121 137 141 152 153 157 160 161")


class XidClasses(Struct, frozen=True):
    """These are the options of `[monitors.nvml]`. An XID that is in no list is the card's fault."""

    application_xids: Xids = _APPLICATION
    harmless_xids: Xids = _HARMLESS
    fault_xids: Xids = ()
    """These are the card's fault, even where another list has them."""

    def blame(self, xid: int) -> Literal["card", "application", "nobody"]:
        if xid in self.fault_xids:
            return "card"
        if xid in self.harmless_xids:
            return "nobody"
        return "application" if xid in self.application_xids else "card"


def fault_of(uuid: str, xid: int) -> Fault:
    meaning = f" ({_MEANINGS[xid]})" if xid in _MEANINGS else ""
    advice = "Reboot the node." if xid in _NEED_REBOOT else RESET_ADVICE
    return Fault(uuid, f"the driver reported XID {xid}{meaning}", advice)
