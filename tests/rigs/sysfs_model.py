"""Cards that hold vGPUs, and the files that sysfs shows for them. It knows nothing of FUSE.

A tree is made of dicts for folders, `Link` and `File`. A refusal is an `OSError`, as from write().
"""

import errno
import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from uuid import uuid4

NVIDIA = 0x10DE
CONTROLLER_3D = 0x030200
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}.?", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Type:
    """With no `name`, or not `described`, an mdev type lacks that file."""

    id: int = 357
    name: str | None = "GRID V100D-4Q"
    mib: int = 4096
    most: int = 8
    heads: int = 4
    frame_rate: int = 60
    resolution: str = "7680x4320"
    described: bool = True

    @property
    def folder(self):
        return f"nvidia-{self.id}"

    @property
    def description(self):
        return (
            f"num_heads={self.heads}, frl_config={self.frame_rate}, framebuffer={self.mib}M, "
            f"max_resolution={self.resolution}, max_instance={self.most}"
        )


@dataclass(frozen=True)
class Link:
    target: str


@dataclass(frozen=True)
class File:
    """With no `text` it cannot be read, and with no `store` it cannot be written."""

    text: str | None = None
    store: Callable[[str], object] | None = None


@dataclass(frozen=True, eq=False)
class _Card:
    address: str
    kind: str  # "mdev", "vendor" or "vfio"
    types: tuple[Type, ...] = ()
    functions: tuple[str, ...] = ()
    header: bool = True
    pci_class: int = CONTROLLER_3D
    vendor: int = NVIDIA
    device: int = 0x1DB6

    @property
    def parents(self):
        return self.functions or (self.address,)


@dataclass
class _Vgpu:
    card: _Card
    parent: str
    type: Type
    busy: bool = False


class InUse(Exception):
    """The kernel does not refuse to remove an mdev that is open. The write waits until it is closed."""


def refusal(number):
    return OSError(number, os.strerror(number))


class Devices:
    def __init__(self):
        self._cards = {}
        self._vgpus = {}

    def add_card(self, address, kind, types=(), functions=0, **facts):
        """Returns the addresses of its virtual functions, which begin at function 4, as NVIDIA's do."""
        bus, _, slot = address.rpartition(":")
        first = int(slot.partition(".")[0], 16) * 8 + 4
        addresses = [f"{bus}:{n // 8:02x}.{n % 8}" for n in range(first, first + functions)]
        self._cards[address] = _Card(address, kind, tuple(types), tuple(addresses), **facts)
        return addresses

    def vgpus(self):
        return {key: vgpu.type.id for key, vgpu in self._vgpus.items()}

    def create(self, address, type_id, uuid=None):
        card = self._cards[address]
        wanted = {each.id: each for each in card.types}[type_id]
        parent = next((each for each in card.parents if self._available(card, each, wanted)), None)
        if parent is None:
            raise refusal(errno.ENOSPC)
        if card.kind == "mdev":
            return self._create_mdev(card, parent, wanted, str(uuid or uuid4()))
        self._set_type(card, parent, str(type_id))
        return parent

    def set_busy(self, key, busy):
        self._vgpus[key].busy = busy

    def reboot(self):
        self._vgpus.clear()

    def _available(self, card, parent, wanted):
        held = [vgpu for vgpu in self._vgpus.values() if vgpu.card is card]
        if any(vgpu.type.mib != wanted.mib for vgpu in held):
            return 0
        room = max(wanted.most - len(held), 0)
        if not card.functions:
            return room
        return int(room > 0 and all(vgpu.parent != parent for vgpu in held))

    def _create_mdev(self, card, parent, wanted, text):
        if not _UUID.fullmatch(text):
            raise refusal(errno.EINVAL)
        if (key := text[:36].lower()) in self._vgpus:
            raise refusal(errno.EEXIST)
        if not self._available(card, parent, wanted):
            raise refusal(errno.EUSERS)
        self._vgpus[key] = _Vgpu(card, parent, wanted)
        return key

    def _remove_mdev(self, key, text):
        if not _number(text):
            return
        if key not in self._vgpus:
            raise refusal(errno.ENODEV)
        if self._vgpus[key].busy:
            raise InUse
        self._delete(key)

    def _set_type(self, card, function, text):
        if type_id := _number(text):
            wanted = next((each for each in self._creatable(card, function) if each.id == type_id), None)
            if wanted is None:
                raise refusal(errno.EINVAL)
            self._vgpus[function] = _Vgpu(card, function, wanted)
        elif function in self._vgpus:
            self._delete(function)

    def _creatable(self, card, function):
        return [each for each in card.types if self._available(card, function, each)]

    def _delete(self, key):
        if self._vgpus[key].busy:
            raise refusal(errno.EBUSY)
        del self._vgpus[key]

    def tree(self):
        root = {}
        for path, node in self._entries():
            *folders, name = path.split("/")
            folder = root
            for each in folders:
                folder = folder.setdefault(each, {})
            if isinstance(node, Link):
                node = Link(posixpath.relpath(f"/{node.target}", posixpath.dirname(f"/{path}")))
            folder.setdefault(name, node)
        return root

    def _entries(self):
        """Each path with its node. Here a link's target starts from the root."""
        yield "bus/pci/devices", {}
        yield "class", {}
        for card in self._cards.values():
            yield from _pci_entries(card)
            for parent in card.parents:
                if card.kind == "mdev":
                    yield from self._mdev_parent_entries(card, parent)
                elif card.kind == "vendor":
                    yield from self._vendor_entries(card, parent)
        for key, vgpu in self._vgpus.items():
            if vgpu.card.kind == "mdev":
                yield from self._mdev_entries(key, vgpu)

    def _mdev_parent_entries(self, card, parent):
        yield "bus/mdev/devices", {}
        yield f"class/mdev_bus/{parent}", Link(_home(parent))
        for each in card.types:
            folder = _type_home(parent, each)
            yield f"{folder}/available_instances", _line(self._available(card, parent, each))
            yield f"{folder}/device_api", _line("vfio-pci")
            yield f"{folder}/create", File(store=partial(self._create_mdev, card, parent, each))
            yield f"{folder}/devices", {}
            if each.name is not None:
                yield f"{folder}/name", _line(each.name)
            if each.described:
                yield f"{folder}/description", _line(each.description)

    def _mdev_entries(self, key, vgpu):
        home, type_home = f"{_home(vgpu.parent)}/{key}", _type_home(vgpu.parent, vgpu.type)
        yield f"{home}/remove", File(store=partial(self._remove_mdev, key))
        yield f"{home}/mdev_type", Link(type_home)
        yield f"{type_home}/devices/{key}", Link(home)
        yield f"bus/mdev/devices/{key}", Link(home)

    def _vendor_entries(self, card, function):
        rows = [("ID", "vGPU Name")] if card.header else []
        rows += [(each.id, each.name or each.folder) for each in self._creatable(card, function)]
        folder, current = f"{_home(function)}/nvidia", self.vgpus().get(function, 0)
        yield f"{folder}/creatable_vgpu_types", File("".join(f"{id_:<6}: {name}\n" for id_, name in rows))
        yield f"{folder}/current_vgpu_type", File(f"{current}\n", partial(self._set_type, card, function))


def _pci_entries(card):
    driver = f"bus/pci/drivers/{'vfio-pci' if card.kind == 'vfio' else 'nvidia'}"
    for address in (card.address, *card.functions):
        home = _home(address)
        yield f"bus/pci/devices/{address}", Link(home)
        yield f"{home}/vendor", _line(f"{card.vendor:#06x}")
        yield f"{home}/device", _line(f"{card.device:#06x}")
        yield f"{home}/class", _line(f"{card.pci_class:#08x}")
        yield f"{home}/driver", Link(driver)
        yield f"{driver}/{address}", Link(home)
    for number, function in enumerate(card.functions):
        yield f"{_home(card.address)}/virtfn{number}", Link(_home(function))
        yield f"{_home(function)}/physfn", Link(_home(card.address))
    if card.functions:
        for name in ("sriov_numvfs", "sriov_totalvfs"):
            yield f"{_home(card.address)}/{name}", _line(len(card.functions))


def _home(address):
    return f"devices/pci{address.rpartition(':')[0]}/{address}"


def _type_home(parent, vgpu_type):
    return f"{_home(parent)}/mdev_supported_types/{vgpu_type.folder}"


def _line(value):
    return File(f"{value}\n")


def _number(text):
    """As the kernel's `kstrtoul` reads it, with the base taken from its prefix."""
    if not (match := re.fullmatch(r"\+?(?:0x([0-9a-f]+)|(0[0-7]*)|([1-9][0-9]*))\n?", text, re.IGNORECASE)):
        raise refusal(errno.EINVAL)
    return int(match[match.lastindex], (16, 8, 10)[match.lastindex - 1])
