"""This module opens the NVIDIA driver, lists its cards and remembers them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pynvml
from msgspec.structs import replace

from hirsel.devices.changes import Change, MakeInstance, RemoveInstance
from hirsel.devices.monitor import STOP_FIRST, Fault, Scan
from hirsel.devices.nvml.calls import card_trouble, driver_trouble, optional
from hirsel.devices.nvml.events import XidWatch
from hirsel.devices.nvml.mig import Geometry
from hirsel.devices.nvml.readings import Identity, read_card, read_identity
from hirsel.devices.nvml.xids import XidClasses, fault_of
from hirsel.model.gpus.cards import Card, Finding
from hirsel.model.text import counted

_NO_LIBRARY = Finding(
    "note",
    "nvml",
    "no NVIDIA driver was found (libnvidia-ml.so.1 is missing), so no NVIDIA card is offered",
    "If this machine has NVIDIA cards, install their driver. Start a container with `--gpus all`.",
)
_MIG_PENDING = f"has a change of MIG mode pending: reboot, or {STOP_FIRST}, and reset the card"
_MIG_OFF = f"can be cut into MIG instances: {STOP_FIRST}, and run `nvidia-smi -mig 1`"


class Driver:
    """This is one process's session with NVML, with what it has learned of each card."""

    def __init__(self, classes: XidClasses) -> None:
        self._classes = classes
        self._xids: XidWatch | None = None
        self._version: str | None = None
        self._cuda_version: str | None = None
        self._identities: dict[str, Identity] = {}
        self._geometries: dict[str, Geometry] = {}
        self._notes: dict[str, dict[str, str]] = {}
        """These are keyed by UUID, and then by topic."""

    def scan(self) -> Scan:
        try:
            if self._xids is None:
                self._open()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                return Scan(findings=(_NO_LIBRARY,))
            self._close()
            raise driver_trouble(error.value) from None
        faults = tuple(self._faults())
        versions = f"driver {self._version or 'unknown'}, CUDA {self._cuda_version or 'unknown'}"
        found = Finding("ok" if count else "note", "nvml", f"{versions}, {counted(count, 'card')}")
        return Scan(tuple(map(str, range(count))), (found,), faults)

    def read(self, index: int) -> Card:
        assert self._xids is not None
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(handle)
            if uuid not in self._identities:
                self._identities[uuid] = read_identity(handle, uuid)
                if not self._xids.watch(handle, uuid):
                    self._note(uuid, "events", "reports no XIDs, so only its readings show its health")
            identity = self._identities[uuid]
            card = read_card(handle, identity, self._geometry(handle, uuid))
        except pynvml.NVMLError as error:
            raise card_trouble(error.value) from None
        if card.integrated:
            self._note(
                uuid, "memory", "has no memory of its own, so --gpu and --mem both draw on the system's"
            )
        peers = tuple(other.uuid for other in self._identities.values() if identity.is_linked_to(other))
        return replace(
            card, driver_version=self._version, cuda_version=self._cuda_version, nvlink_peers=peers
        )

    def change(self, index: int, change: Change) -> None:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        geometry = self._geometries[pynvml.nvmlDeviceGetUUID(handle)]
        if isinstance(change, MakeInstance):
            geometry.make(change.cut)
        else:
            assert isinstance(change, RemoveInstance)
            geometry.remove(change.cut)

    def _geometry(self, handle: Any, uuid: str) -> Geometry | None:
        """Return the card's MIG geometry, or `None` outside MIG mode."""
        current, pending = optional("nvmlDeviceGetMigMode", handle) or (None, None)
        self._notes.get(uuid, {}).pop("mig", None)
        if current != pending:
            self._note(uuid, "mig", _MIG_PENDING)
        elif current == 0:
            self._note(uuid, "mig", _MIG_OFF)
        if not current:
            self._geometries.pop(uuid, None)
            return None
        # The privilege may come later.
        if uuid not in self._geometries or not self._geometries[uuid].profiles:
            self._geometries[uuid] = Geometry(handle)
        return self._geometries[uuid]

    def notes(self, uuid: str) -> tuple[str, ...]:
        return tuple(self._notes.get(uuid, {}).values())

    def _open(self) -> None:
        pynvml.nvmlInit()
        self._version = optional("nvmlSystemGetDriverVersion")
        cuda = optional("nvmlSystemGetCudaDriverVersion_v2") or optional("nvmlSystemGetCudaDriverVersion")
        self._cuda_version = f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None
        self._xids = XidWatch()

    def _close(self) -> None:
        """Let go of the driver, which cannot be reloaded while it is open."""
        if self._xids is not None:
            self._xids = None
            self._identities.clear()
            self._geometries.clear()
            optional("nvmlShutdown")

    def _faults(self) -> Iterator[Fault]:
        assert self._xids is not None
        for uuid, xid in self._xids.drain():
            blamed = self._classes.blame(xid)
            if blamed == "card":
                yield fault_of(uuid, xid)
            elif blamed == "application":
                self._note(uuid, "xid", f"reported XID {xid}, which is a program's fault and not the card's")

    def _note(self, uuid: str, topic: str, text: str) -> None:
        self._notes.setdefault(uuid, {})[topic] = text
