"""This module reads and writes the parts of a guest's XML that concern Hirsel. It does no I/O."""

from __future__ import annotations

import re
from collections.abc import Iterator
from xml.etree import ElementTree

from hirsel.model.records import DeviceAssignment

_PCI_PARTS = ("domain", "bus", "slot", "function")


def hostdev_xml(assignment: DeviceAssignment) -> str | None:
    """Return the XML that attaches a slice, or `None` for one that no guest can be given."""
    if assignment.bus is None:
        return None
    # Unmanaged, or libvirt would rebind a vGPU's function to vfio-pci, and a whole card to the host.
    hostdev = ElementTree.Element("hostdev", mode="subsystem", type=assignment.bus, managed="no")
    if assignment.bus == "mdev":
        hostdev.set("model", "vfio-pci")
        address = {"uuid": assignment.uuid}
    else:
        address = {
            part: f"0x{n}" for part, n in zip(_PCI_PARTS, re.split("[:.]", assignment.device), strict=True)
        }
    ElementTree.SubElement(ElementTree.SubElement(hostdev, "source"), "address", address)
    ElementTree.indent(hostdev)
    return ElementTree.tostring(hostdev, encoding="unicode")


def parse_domains(output: str) -> Iterator[ElementTree.Element]:
    """Parse definitions that were printed one after another."""
    yield from ElementTree.fromstring(f"<all>{output}</all>").iterfind("domain")


def devices_of(domain: ElementTree.Element) -> tuple[str, ...]:
    """Return the UUIDs of its mediated devices, and the addresses of its PCI host devices."""
    devices = [
        each.get("uuid", "").lower() for each in domain.iterfind(_sources("mdev", "[@model='vfio-pci']"))
    ]
    for each in domain.iterfind(_sources("pci")):
        devices.append("{:04x}:{:02x}:{:02x}.{:x}".format(*(int(each.get(p, "0"), 16) for p in _PCI_PARTS)))
    return tuple(devices)


def _sources(kind: str, more: str = "") -> str:
    return f"devices/hostdev[@type='{kind}']{more}/source/address"
