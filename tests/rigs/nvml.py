"""A stand-in NVIDIA driver for the real `nvidia-ml-py`, which a test can change while a pool runs.

    nvml = FakeNvml(tmp_path)          # start processes with `nvml.env` among their variables
    card = nvml.add_card(model="Tesla T4", total_bytes=15 * GIB)
    card.set(fault="hang")

A fault is `None`, `"hang"` (for good), `"crash"`, `"lost"`, or an NVML error's name, such as
`"no_permission"` or `"DRIVER_NOT_LOADED"`. `errors` gives single functions a fault, by their C names.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import subprocess
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import pynvml

from hirsel.model.units import MIB
from rigs.needs import need

_SOURCE = Path(__file__).with_suffix(".c")
_FAULTS = {None: 0, "hang": -1, "crash": -2, "lost": pynvml.NVML_ERROR_GPU_IS_LOST}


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

    def set(self, **changes):
        for name, value in changes.items():
            setattr(self, name, value)
        self.nvml.write()

    def set_processes(self, compute, graphics=None):
        """Replace the processes, each given as pid: bytes, or pid: None where the size is unknown."""
        self.set(compute=dict(compute), graphics=dict(graphics or {}))

    def raise_xid(self, xid):
        """Only a process that has already read this card sees it."""
        self.set(xids=[*self.xids, xid])

    def add_instance(self, slot, profile="1g.10gb", mib=9728):
        name = {"uuid": f"MIG-{uuid.uuid5(uuid.NAMESPACE_URL, f'{self.uuid}/{slot}')}"}
        size = {"total_bytes": mib * MIB, "reserved_bytes": 0}
        instance = self.nvml.add_card(listed=False, model=f"{self.model} MIG {profile}", **name, **size)
        slots = self.instances + [None] * (slot + 1 - len(self.instances))
        slots[slot] = instance
        self.set(mig_mode=True, instances=slots)
        return instance

    def state(self):
        sizes = (self.graphics | self.compute).values()
        return {
            "uuid": self.uuid,
            "pci": self.pci,
            "model": self.model,
            "total": self.total_bytes,
            "reserved": self.reserved_bytes,
            "used": self.extra_used_bytes + sum(size or 0 for size in sizes),
            "utilization": self.utilization,
            "temperature": self.temperature,
            "power": _milli(self.power_watts),
            "limit": _milli(self.power_limit_watts),
            "mig_mode": None if self.mig_mode is None else int(self.mig_mode),
            "links": [0 if end == "switch" else end.handle for end in self.links],
            "instances": [instance.handle if instance else 0 for instance in self.instances],
            "compute": _pairs(self.compute),
            "graphics": _pairs(self.graphics),
            "xids": self.xids,
        } | _codes(self.errors | {"fault": self.fault})


class FakeNvml:
    """The driver. `old_driver` leaves out the newer symbols, and `installed=False` the library itself."""

    def __init__(self, folder, *, old_driver=False, installed=True):
        self._folder = Path(folder) / "fake-nvml"
        self._folder.mkdir(parents=True)
        self._state = self._folder / "state"
        self._old_driver = old_driver
        self._settings = {"init_error": None, "driver_version": "580.105.08", "cuda": 13000, "errors": {}}
        self._devices = []
        search = filter(None, [str(self._folder), os.environ.get("LD_LIBRARY_PATH")])
        self.env = {"LD_LIBRARY_PATH": os.pathsep.join(search), "FAKE_NVML_STATE": str(self._state)}
        self.write()
        if installed:
            self.install()

    def install(self):
        draft = shutil.copy(_built(self._old_driver), self._folder / "library.new")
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

    def write(self):
        driver = {
            "driver_version": self._settings["driver_version"],
            "cuda": self._settings["cuda"],
            "cards": [device.handle for device in self._devices if device.listed],
        } | _codes(self._settings["errors"] | {"fault": self._settings["init_error"]})
        scopes = [driver, *(device.state() for device in self._devices)]
        lines = [
            f"{scope} {key} {' '.join(map(str, value)) if isinstance(value, list) else value}\n"
            for scope, values in enumerate(scopes)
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


def _pairs(processes):
    return [number for pid, size in processes.items() for number in (pid, -1 if size is None else size)]


def _built(old_driver):
    """The library, compiled once for each version of the source, however many tests ask at once."""
    need(shutil.which("gcc"), "needs gcc to build the stand-in NVML library")
    flags = ["-shared", "-fPIC", "-O1", "-Wall", *(["-DOLD_DRIVER"] if old_driver else [])]
    version = hashlib.sha256(_SOURCE.read_bytes() + repr((flags, os.uname().machine)).encode()).hexdigest()
    library = _SOURCE.parent / "__pycache__" / f"nvml-{version[:16]}.so"
    library.parent.mkdir(exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            draft = library.with_suffix(".new")
            subprocess.run(["gcc", *flags, "-o", draft, _SOURCE], check=True)
            draft.replace(library)
    return library
