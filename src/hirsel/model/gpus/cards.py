"""This module holds what monitors report of cards. An unknown reading is `None`, never 0."""

from __future__ import annotations

import re
from typing import Literal

from msgspec import Struct

from hirsel.model.gpus.partitions import Cut, MigInstance, MigProfile, Vgpu, VgpuType
from hirsel.model.gpus.pci import pci_address
from hirsel.model.gpus.vendors import Binding

NOT_ENFORCED = "shares are not being enforced"
DISPLAY_PERCENT = 30
"""A display's drawing explains this much utilisation, and no card that shows more counts as idle."""
_BARE_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")


class GpuProcess(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """This is one process on one card. The agent fills in whose it is, and monitors the rest."""

    pid: int
    memory_bytes: int | None = None
    graphics: bool = False
    """It only draws, as a display server does."""
    instance: str | None = None
    """The UUID of the MIG instance that it runs on."""
    user: str | None = None
    """`None` where the pid means nothing on this node, as inside a container."""
    command: str | None = None
    ticket: int | None = None
    """The attempt that the process belongs to, if the pool started it."""
    rank: int | None = None
    also_graphics: bool = False
    """It both computes and draws, as a remote-display daemon or a simulator does."""
    utilization: int | None = None
    """The percent of the time for which the card ran this process's kernels."""
    bystander: bool = False
    """It is another user's and is in no container, so it is not what a job's `docker run` started."""


class Card(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """This is a physical GPU at one moment."""

    uuid: str
    model: str
    memory_bytes: int
    """What can be leased: the total less the driver's reserve."""
    total_bytes: int
    index: int = 0
    """Its place among all the node's cards in PCI order, offered or not. The probe sets it."""
    cuda_index: int | None = None
    """Its number under CUDA_DEVICE_ORDER=PCI_BUS_ID, where that is certain. The probe sets it."""
    pci_address: str | None = None
    """In the form of sysfs: `0000:00:1e.0`."""
    used_bytes: int | None = None
    """In use by anyone, not counting the driver's reserve."""
    utilization: int | None = None
    """Percent."""
    temperature_celsius: int | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    driver_version: str | None = None
    cuda_version: str | None = None
    problem: str | None = None
    """Why the card is unhealthy, in plain words."""
    mig_mode: bool = False
    instances: tuple[MigInstance, ...] = ()
    mig_profiles: tuple[MigProfile, ...] = ()
    """What it can be cut into. Empty where the agent lacks the privilege, as is `cuts`."""
    cuts: tuple[Cut, ...] = ()
    for_guests: Literal["mdev", "vendor", "whole"] | None = None
    """It runs no CUDA on the host. It makes vGPUs in one of two ways, or is bound to vfio-pci."""
    vgpu_types: tuple[VgpuType, ...] = ()
    vgpus: tuple[Vgpu, ...] = ()
    functions: tuple[str, ...] | None = None
    """With SR-IOV, the addresses of the virtual functions that hold no vGPU."""
    cut_problem: str | None = None
    """Why no instance or vGPU can be made on it now."""
    simulated: bool = False
    nvlink_peers: tuple[str, ...] = ()
    """The UUIDs of the cards that NVLink joins it to, directly or through a switch."""
    processes: tuple[GpuProcess, ...] = ()
    promised_bytes: int = 0
    """Leased by other pools on this machine, as are these instances. The agent sets both."""
    promised_instances: tuple[str, ...] = ()
    compute_mode: Literal["default", "exclusive", "prohibited"] = "default"
    """The card admits any number of CUDA contexts, one, or none."""
    integrated: bool = False
    """The card's memory is the system's RAM."""
    keeps_pages: bool = False
    """The card shows memory as used after its process has ended, and gives it to the next that asks."""
    process_list: Literal["complete", "partial", "none"] = "complete"
    """`processes` may lack some in a container, and is empty where the driver cannot list them."""
    vendor: str = "nvidia"
    """One rank is never given the cards of two vendors. The probe sets it from the card's monitor."""
    binding: Binding | None = None
    """This says how a job is given the card. The probe supplies a default, for all but NVIDIA's."""

    @property
    def healthy(self) -> bool:
        return self.problem is None

    @property
    def undivided(self) -> bool:
        """Say whether CUDA can use it as one card."""
        return not self.mig_mode and self.for_guests is None

    @property
    def unlisted_bytes(self) -> int:
        """Return the memory in use that the sizes of the listed processes do not explain."""
        unlisted = self.used_bytes or 0
        for each in self.processes:
            unlisted -= each.memory_bytes or 0
        return max(0, unlisted)

    @property
    def runs_mps(self) -> bool:
        """An MPS server holds the card's context, and runs its clients' kernels as its own."""
        return any((each.command or "").startswith("nvidia-cuda-mps") for each in self.processes)

    @property
    def exclusive(self) -> bool:
        """Only one process at a time can compute on the card."""
        return self.compute_mode == "exclusive" and not self.runs_mps

    def profile(self, name: str | None) -> MigProfile | None:
        return next((profile for profile in self.mig_profiles if profile.name == name), None)

    def instance_at(self, profile: str | None, start: int | None) -> MigInstance | None:
        return next((each for each in self.instances if (each.profile, each.start) == (profile, start)), None)

    def vgpu_type(self, id: str | None) -> VgpuType | None:
        """Find a type by its id or its name."""
        return next((kind for kind in self.vgpu_types if id and kind.is_called(id)), None)


class Finding(Struct, frozen=True, omit_defaults=True):
    """This is one line of `hirsel doctor`: what was found, and what to do about it."""

    level: Literal["ok", "note", "warning", "error"]
    subject: str
    text: str
    advice: str | None = None


class Survey(Struct, frozen=True):
    """A survey holds the cards that a node offers, and what its monitors have to say."""

    cards: tuple[Card, ...] = ()
    findings: tuple[Finding, ...] = ()


def selects(selector: str, card: Card) -> bool:
    """Say whether an index, a PCI address, a UUID or the start of one names this card."""
    text = selector.strip().lower()
    if is_index(text):
        return int(text) == card.index
    if address := pci_address(text):
        return address == card.pci_address
    uuid = cuda_uuid(card.uuid).lower()
    return bool(text) and (uuid.startswith(text) or uuid.removeprefix("gpu-").startswith(text))


def cuda_uuid(uuid: str) -> str:
    """Return a UUID with the prefix that CUDA needs. A Jetson's has none, and would pass for an index."""
    return f"GPU-{uuid}" if _BARE_UUID.fullmatch(uuid) else uuid


def shares_subject(card: Card) -> str:
    """Return the subject of the finding that says whether a card's shares are enforced."""
    return f"card {card.index} shares"


def is_index(text: str) -> bool:
    return re.fullmatch(r"[0-9]{1,4}", text) is not None
