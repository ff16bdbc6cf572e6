"""Whose fault an XID is. Published catalogues disagree, so the config has the last word."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

from hirsel.devices.monitor import Fault

Xids = tuple[Annotated[int, Meta(ge=0)], ...]

_MEANINGS = {48: "a double-bit ECC error", 79: "the card fell off the bus", 95: "an uncontained ECC error"}
_NEED_REBOOT = {79}


class XidClasses(Struct, frozen=True):
    """The options of `[monitors.nvml]`. An XID that is in no list is the card's fault."""

    application_xids: Xids = (13, 31, 32, 43, 45, 68, 69, 94, 109)
    harmless_xids: Xids = (63, 92)
    fault_xids: Xids = ()
    """The card's fault, even where another list has them."""

    def blame(self, xid: int) -> Literal["card", "application", "nobody"]:
        if xid in self.fault_xids:
            return "card"
        if xid in self.harmless_xids:
            return "nobody"
        return "application" if xid in self.application_xids else "card"


def fault_of(uuid: str, xid: int) -> Fault:
    meaning = f" ({_MEANINGS[xid]})" if xid in _MEANINGS else ""
    advice = "Reboot the node." if xid in _NEED_REBOOT else "Reset the card or reboot the node."
    return Fault(uuid, f"the driver reported XID {xid}{meaning}", advice)
