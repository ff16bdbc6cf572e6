"""A stand-in NVIDIA driver for the real `nvidia-ml-py`, which a test can change while a pool runs.

    nvml = FakeNvml(tmp_path)          # start processes with `nvml.env` among their variables
    card = nvml.add_card(model="Tesla T4", total_bytes=15 * GIB)
    card.set(fault="hang")

A fault is `None`, `"hang"` (for good), `"crash"`, `"lost"`, or an NVML error's name, such as
`"no_permission"` or `"DRIVER_NOT_LOADED"`. `errors` gives single functions a fault, by their C names.

    card = nvml.add_card().enable_mig("a100-40gb")   # any process may now make and destroy instances
    card.use(card.cut("3g.20gb", 4).uuid, {pid: GIB})
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import os
import shutil
import subprocess
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pynvml

from hirsel.model.units import MIB
from rigs.needs import need

_SOURCE = Path(__file__).with_suffix(".c")
_FAULTS = {None: 0, "hang": -1, "crash": -2, "lost": pynvml.NVML_ERROR_GPU_IS_LOST}
_COMPUTE_PROFILES = {1: 0, 2: 1, 3: 2, 4: 3, 7: 4}  # slices: id
_COMPUTE_MODES = {None: None, "default": 0, "prohibited": 2, "exclusive": 3}
_FIRST_HANDLE = 1000


class Profile(NamedTuple):
    name: str
    index: int
    id: int
    most: int
    mib: int
    size: int
    starts: tuple[int, ...]

    @property
    def slices(self):
        return int(self.name.partition("g")[0])


def _seven_slices(gb, eighth, quarter, half, whole):
    return (
        Profile(f"1g.{gb // 8}gb", 0, 19, 7, eighth, 1, tuple(range(7))),
        Profile(f"1g.{gb // 8}gb+me", 7, 20, 1, eighth, 1, tuple(range(7))),
        Profile(f"1g.{gb // 4}gb", 9, 15, 4, quarter, 2, (0, 2, 4, 6)),
        Profile(f"2g.{gb // 4}gb", 1, 14, 3, quarter, 2, (0, 2, 4)),
        Profile(f"3g.{gb // 2}gb", 2, 9, 2, half, 4, (0, 4)),
        Profile(f"4g.{gb // 2}gb", 3, 5, 1, half, 4, (0,)),
        Profile(f"7g.{gb}gb", 4, 0, 1, whole, 8, (0,)),
    )


_A30 = (
    Profile("1g.6gb", 0, 14, 4, 5952, 1, (0, 1, 2, 3)),
    Profile("1g.6gb+me", 7, 21, 1, 5952, 1, (0, 1, 2, 3)),
    Profile("2g.12gb", 1, 5, 2, 11_968, 2, (0, 2)),
    Profile("4g.24gb", 3, 0, 1, 24_000, 4, (0,)),
)
_MIG_CARDS = {  # model, MiB, profiles
    "a100-40gb": ("NVIDIA A100-SXM4-40GB", 40_960, _seven_slices(40, 4864, 9984, 20_096, 40_448)),
    "a100-80gb": ("NVIDIA A100-SXM4-80GB", 81_920, _seven_slices(80, 9728, 19_968, 40_192, 80_896)),
    "h100-80gb": ("NVIDIA H100 80GB HBM3", 81_559, _seven_slices(80, 9984, 20_096, 40_448, 81_152)),
    "a30": ("NVIDIA A30", 24_576, _A30),
}


class Cut(NamedTuple):
    """A GPU instance. `uuid` is that of its first compute instance, if it has one."""

    start: int
    profile: str
    uuid: str | None


class _Part(NamedTuple):
    """A line of the file that nvml_mig.c describes."""

    handle: int
    card: int
    parent: int
    id: int
    profile: int
    start: int
    uuid: str


class _Parts:
    """The driver's GPU and compute instances, which other processes change too."""

    def __init__(self, path):
        self._path = path
        self._last_handle, self.all = _FIRST_HANDLE, []
        if path.exists():
            last_handle, *lines = path.read_text().splitlines()
            self._last_handle = int(last_handle)
            self.all = [_Part(*map(int, words[:-1]), words[-1]) for words in map(str.split, lines)]

    def under(self, card, parent=0):
        return sorted(part for part in self.all if (part.card, part.parent) == (card, parent))

    def add(self, *fields):
        self._last_handle += 1
        self.all.append(_Part(self._last_handle, *fields))
        return self.all[-1]

    def save(self):
        lines = [[self._last_handle], *self.all]
        draft = self._path.with_suffix(".mig.new")
        draft.write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
        draft.replace(self._path)


@dataclass(slots=True, eq=False)
class FakeCard:
    """A card, or one of its MIG instances. A reading of `None` is answered with NOT_SUPPORTED."""

    nvml: FakeNvml = field(repr=False)
    handle: int
    uuid: str
    pci: str | None
    model: str = "NVIDIA A100-SXM4-80GB"
    total_bytes: int | None = 81_920 * MIB
    reserved_bytes: int = 869 * MIB
    extra_used_bytes: int = 0
    utilization: int | None = 0
    temperature: int | None = 31
    power_watts: float | None = 62.5
    power_limit_watts: float | None = 400
    mig_mode: bool | None = None
    fault: str | None = None
    errors: dict[str, str | None] = field(default_factory=dict)
    listed: bool = True
    links: list[FakeCard | str] = field(default_factory=list, repr=False)
    """The far end of each NVLink: another card, or "switch"."""
    instances: list[FakeCard | None] = field(default_factory=list)
    compute: dict[int, int | None] = field(default_factory=dict)
    graphics: dict[int, int | None] = field(default_factory=dict)
    xids: list[int] = field(default_factory=list)
    profiles: tuple[Profile, ...] = field(default=(), repr=False)
    privileged: bool = True
    gpu_instance_id: int | None = None
    instance_processes: dict[int, dict[int, int | None]] = field(default_factory=dict)
    """By the handle of a compute instance."""
    vgpu_types: list[dict] = field(default_factory=list)
    """Each has `id`, `name` and `mib`, and may have `heads`, `frame_rate`, `resolution` and `most`."""
    compute_mode: str | None = "default"
    process_utilization: dict[int, int] | None = None
    """The percent of each pid. As with the real driver, a process at 0 has no sample."""
    lists_processes: bool = True
    numa_node: int | None = None
    reserve_is_used: bool | None = None
    """The first memory call counts the reserve as used. By default only the newer driver's does."""

    def set(self, **changes):
        for name, value in changes.items():
            setattr(self, name, value)
        self.nvml.write()

    def set_processes(self, compute, graphics=None):
        """Replace the processes, each given as pid: bytes, or pid: None where the size is unknown."""
        self.set(compute=dict(compute), graphics=dict(graphics or {}))

    def keep_pages_of(self, pid):
        """The process leaves the list, and its memory still shows as used, as on a GH200."""
        others = {each: size for each, size in self.compute.items() if each != pid}
        self.set(compute=others, extra_used_bytes=self.extra_used_bytes + self.compute[pid])

    def compute_profiles(self):
        """The id of each compute instance's profile, by its start."""
        with self.nvml.parts() as parts:
            return {
                part.start: part.profile for part in parts.all if part.card == self.handle and part.parent
            }

    def raise_xid(self, xid):
        """Only a process that has already read this card sees it."""
        self.set(xids=[*self.xids, xid])

    def add_instance(self, slot, profile="1g.10gb", mib=9728):
        """A fixed MIG device, on a card whose instances the caller may neither list nor change."""
        name = {"uuid": f"MIG-{uuid.uuid5(uuid.NAMESPACE_URL, f'{self.uuid}/{slot}')}"}
        size = {"total_bytes": mib * MIB, "reserved_bytes": 0, "gpu_instance_id": slot + 1}
        instance = self.nvml.add_card(listed=False, model=f"{self.model} MIG {profile}", **name, **size)
        slots = self.instances + [None] * (slot + 1 - len(self.instances))
        slots[slot] = instance
        profiles = self.profiles or _MIG_CARDS["a100-80gb"][2]
        self.set(mig_mode=True, instances=slots, profiles=profiles, privileged=False)
        return instance

    def enable_mig(self, kind):
        """Become that kind of card, with its model and memory, in MIG mode and with no instance."""
        model, mib, profiles = _MIG_CARDS[kind]
        self.set(mig_mode=True, model=model, total_bytes=mib * MIB, profiles=profiles)
        return self

    def layout(self):
        names = {profile.id: profile.name for profile in self.profiles}
        with self.nvml.parts() as parts:
            uuids = {part.parent: part.uuid for part in sorted(parts.all, reverse=True)}
            own = parts.under(self.handle)
        return sorted(Cut(part.start, names[part.profile], uuids.get(part.handle)) for part in own)

    def cut(self, profile, start, compute=True):
        """Make an instance as an administrator would, whatever the card's faults and `privileged`."""
        wanted = {each.name: each for each in self.profiles}[profile]
        sizes = {each.id: each.size for each in self.profiles}
        name = f"MIG-{uuid.uuid4()}" if compute else None
        with self.nvml.parts() as parts:
            others = parts.under(self.handle)
            if (
                start not in wanted.starts
                or any(start - sizes[other.profile] < other.start < start + wanted.size for other in others)
                or sum(other.profile == wanted.id for other in others) >= wanted.most
            ):
                raise ValueError(f"no {profile} can start at {start}")
            free_id = next(n for n in itertools.count(1) if all(other.id != n for other in others))
            made = parts.add(self.handle, 0, free_id, wanted.id, start, "-")
            if compute:
                parts.add(self.handle, made.handle, 0, _COMPUTE_PROFILES[wanted.slices], start, name)
            parts.save()
        return Cut(start, profile, name)

    def use(self, uuid, processes):
        """Replace the processes of one instance, given as for `set_processes`."""
        with self.nvml.parts() as parts:
            handle = {part.uuid: part.handle for part in parts.all if part.card == self.handle}[uuid]
            self.set(instance_processes=self.instance_processes | {handle: dict(processes)})

    def reboot(self):
        with self.nvml.parts() as parts:
            parts.all = [part for part in parts.all if part.card != self.handle]
            parts.save()
            self.set(instances=[], instance_processes={})

    def scopes(self):
        yield self.handle, self.state() | self._mig_state() | self._vgpu_state()
        for handle, processes in self.instance_processes.items():
            yield handle, {"compute": _pairs(processes), "used": _used(processes)}

    def _mig_state(self):
        profiles = {
            f"profile{p.index}": [p.id, p.slices, p.most, p.mib, p.size, _mask(p.starts), p.name]
            for p in self.profiles
        }
        slots = {f"slot{slot}": each.handle for slot, each in enumerate(self.instances) if each}
        return {
            "privileged": int(self.privileged),
            "gpu_instance": self.gpu_instance_id,
            "slots": max((profile.most for profile in self.profiles), default=7),
            **profiles,
            **slots,
        }

    def _vgpu_state(self):
        facts = {f"vgpu_{key}{each['id']}": value for each in self.vgpu_types for key, value in each.items()}
        return facts | {"vgpus": [each["id"] for each in self.vgpu_types]}

    def state(self):
        processes = [self.graphics | self.compute, *self.instance_processes.values()]
        busy = {pid: percent for pid, percent in (self.process_utilization or {}).items() if percent}
        reserve_is_used = not self.nvml.old_driver if self.reserve_is_used is None else self.reserve_is_used
        return {
            "uuid": self.uuid,
            "pci": self.pci,
            "model": self.model,
            "total": self.total_bytes,
            "reserved": self.reserved_bytes,
            "used": self.extra_used_bytes + sum(map(_used, processes)),
            "utilization": self.utilization,
            "temperature": self.temperature,
            "power": _milli(self.power_watts),
            "limit": _milli(self.power_limit_watts),
            "mig_mode": None if self.mig_mode is None else int(self.mig_mode),
            "links": [0 if end == "switch" else end.handle for end in self.links],
            "compute": _pairs(self.compute),
            "graphics": _pairs(self.graphics),
            "xids": self.xids,
            "compute_mode": _COMPUTE_MODES[self.compute_mode],
            "samples": None if self.process_utilization is None else _pairs(busy),
            "no_process_list": int(not self.lists_processes),
            "numa_node": self.numa_node,
            "reserve_is_used": int(reserve_is_used),
        } | _codes(self.errors | {"fault": self.fault})


class FakeNvml:
    """The driver. `old_driver` leaves out the newer symbols, and `installed=False` the library itself."""

    def __init__(self, folder, *, old_driver=False, installed=True):
        self._folder = Path(folder) / "fake-nvml"
        self._folder.mkdir(parents=True)
        self._state = self._folder / "state"
        self.old_driver = old_driver
        self._settings = {"init_error": None, "driver_version": "580.105.08", "cuda": 13000, "errors": {}}
        self._devices = []
        search = filter(None, [str(self._folder), os.environ.get("LD_LIBRARY_PATH")])
        self.env = {"LD_LIBRARY_PATH": os.pathsep.join(search), "FAKE_NVML_STATE": str(self._state)}
        self.write()
        if installed:
            self.install()

    def install(self):
        draft = shutil.copy(_built(self.old_driver), self._folder / "library.new")
        os.replace(draft, self._folder / "libnvidia-ml.so.1")

    def add_card(self, **fields):
        """A healthy, idle A100 of 80 GB, but for the given fields of `FakeCard`."""
        handle = len(self._devices) + 1
        name = uuid.uuid5(uuid.NAMESPACE_URL, f"{self._folder}/{handle}")
        defaults = {"uuid": f"GPU-{name}", "pci": f"00000000:{0x19 + handle:02X}:00.0"}
        self._devices.append(FakeCard(self, handle, **(defaults | fields)))
        self.write()
        return self._devices[-1]

    def set(self, **changes):
        """`init_error` is a fault of the whole driver, so it also strikes a process that has it open."""
        if unknown := changes.keys() - self._settings.keys():
            raise TypeError(f"unknown settings: {sorted(unknown)}")
        self._settings |= changes
        self.write()

    def hung_pids(self):
        """Every process that has entered a call that hangs, in order."""
        path = self._state.with_suffix(".hung")
        return [int(pid) for pid in path.read_text().split()] if path.exists() else []

    @contextlib.contextmanager
    def parts(self):
        """The MIG instances, which no process changes meanwhile."""
        with self._state.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield _Parts(self._state.with_suffix(".mig"))

    def write(self):
        driver = {
            "driver_version": self._settings["driver_version"],
            "cuda": self._settings["cuda"],
            "cards": [device.handle for device in self._devices if device.listed],
        } | _codes(self._settings["errors"] | {"fault": self._settings["init_error"]})
        scopes = [(0, driver), *(scope for device in self._devices for scope in device.scopes())]
        lines = [
            f"{scope} {key} {' '.join(map(str, value)) if isinstance(value, list | tuple) else value}\n"
            for scope, values in scopes
            for key, value in values.items()
            if value is not None
        ]
        draft = self._state.with_suffix(".new")
        draft.write_text("".join(lines))
        draft.replace(self._state)


def _codes(faults):
    return {
        key: _FAULTS[fault] if fault in _FAULTS else getattr(pynvml, f"NVML_ERROR_{fault.upper()}")
        for key, fault in faults.items()
    }


def _milli(value):
    return None if value is None else round(value * 1000)


def _mask(bits):
    return sum(1 << bit for bit in bits)


def _used(processes):
    return sum(size or 0 for size in processes.values())


def _pairs(processes):
    return [number for pid, size in processes.items() for number in (pid, -1 if size is None else size)]


def _built(old_driver):
    """The library, compiled once for each version of the source, however many tests ask at once."""
    need(shutil.which("gcc"), "needs gcc to build the stand-in NVML library")
    flags = ["-shared", "-fPIC", "-O1", "-Wall", *(["-DOLD_DRIVER"] if old_driver else [])]
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCE.parent.glob("nvml*.c")))
    version = hashlib.sha256(sources + repr((flags, os.uname().machine)).encode()).hexdigest()
    library = _SOURCE.parent / "__pycache__" / f"nvml-{version[:16]}.so"
    library.parent.mkdir(exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            draft = library.with_suffix(".new")
            subprocess.run(["gcc", *flags, "-o", draft, _SOURCE], check=True)
            draft.replace(library)
    return library
