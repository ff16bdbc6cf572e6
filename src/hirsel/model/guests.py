"""This module describes KVM guests, as their node's libvirt knows them."""

from __future__ import annotations

import re

from msgspec import Struct

from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted


class Guest(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A guest is one libvirt domain, with the host devices that it holds."""

    uuid: str
    name: str
    running: bool = False
    persistent: bool = True
    defined: tuple[str, ...] = ()
    """The host devices in its definition: UUIDs of mediated devices, and PCI addresses."""
    live: tuple[str, ...] = ()
    """Those that it runs with."""
    absent: tuple[str, ...] | None = None
    """Those in its definition that the host does not have. An older agent does not say."""
    may_be_made: tuple[str, ...] = ()
    """Those in its definition that mdevctl or a hook of libvirt's may make before it starts."""

    def holds(self, device: str) -> bool:
        return device in self.defined or device in self.live


def parse_uuid(value: object, what: str) -> str:
    text = str(value).strip().lower()
    if not re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text) or not text.strip("0-"):
        raise BadRequest(
            f"{what} {quoted(value)} is not a UUID; one looks like 4b20d080-1b54-4048-85b3-a6a62d165c01"
        )
    return text
