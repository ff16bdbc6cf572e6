"""This module reads and writes sysfs, where any file may be missing and the driver answers by errno."""

from __future__ import annotations

import errno
import os
import zlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from hirsel.devices.monitor import Trouble
from hirsel.home.layout import sysfs_root
from hirsel.model.gpus.cards import Card
from hirsel.model.gpus.partitions import VgpuType
from hirsel.model.gpus.pci import pci_address
from hirsel.model.text import printable

_NO_PRIVILEGE = "the agent may not write to sysfs, which needs root"
_MEANINGS = {
    errno.EACCES: _NO_PRIVILEGE,
    errno.EPERM: _NO_PRIVILEGE,
    errno.EBUSY: "it is in use",
    errno.EEXIST: "the UUID is taken",
    errno.ENOSPC: "the card is full",
    errno.EUSERS: "the card is full",
}
_PCI_NAMES = ("/usr/share/misc/pci.ids", "/usr/share/hwdata/pci.ids")


def top() -> Path:
    return Path(sysfs_root())


def read(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None


def names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def addresses(folder: Path) -> list[str]:
    return [name for name in names(folder) if pci_address(name) == name]


def write(path: Path, text: str, purpose: str) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)
        try:
            os.write(descriptor, text.encode() + b"\n")
        finally:
            os.close(descriptor)
    except OSError as error:
        cause = _MEANINGS.get(error.errno or 0, f"{error.strerror}; `dmesg` may say why")
        raise Trouble(f"cannot {purpose}: writing to {path} failed: {cause}") from None


def write_problem(path: Path) -> str | None:
    return _NO_PRIVILEGE if path.exists() and not os.access(path, os.W_OK) else None


def by_card(functions: Iterable[Path]) -> dict[str, list[Path]]:
    """Group virtual functions under the address of their card. Any other device is a card itself."""
    cards: dict[str, list[Path]] = {}
    for function in functions:
        cards.setdefault(physical_function(function) or function.name, []).append(function)
    return dict(sorted(cards.items()))


def physical_function(device: Path) -> str | None:
    try:
        return os.path.basename(os.readlink(device / "physfn"))
    except OSError:
        return None


def is_display(device: Path) -> bool | None:
    kind = read(device / "class")
    return None if kind is None else kind.startswith("0x03")


def blank_card(seed: str, address: str, types: Iterable[VgpuType] = ()) -> Card:
    """Return what sysfs alone can say of a card. It has no UUID, so it is known by node and address."""
    types = list(types)
    size = max(((kind.memory_bytes or 0) * (kind.max_instances or 1) for kind in types), default=0)
    device = top() / "bus/pci/devices" / address
    by_type = next((kind.name.rpartition("-")[0] for kind in types if kind.name), None)
    ids = [(read(device / name) or "").removeprefix("0x") for name in ("vendor", "device")]
    model = by_type or _pci_name(*ids) or (f"PCI {':'.join(ids)}" if all(ids) else "GPU")
    uuid = f"PCI-{zlib.crc32(seed.encode()):08x}-{address}"
    return Card(uuid=uuid, model=printable(model), pci_address=address, memory_bytes=size, total_bytes=size)


@lru_cache(maxsize=64)
def _pci_name(vendor: str, device: str) -> str | None:
    for path in _PCI_NAMES if vendor and device else ():
        ours = False
        for line in (read(Path(path)) or "").splitlines():
            if line[:1].isalnum():
                ours = line.startswith(vendor + " ")
            elif ours and line.startswith(f"\t{device} "):
                return line.split(maxsplit=1)[1]
    return None
