"""This module describes the ways in which hardware cuts a card: into MIG instances, or into vGPUs."""

from __future__ import annotations

from msgspec import Struct


class MigInstance(Struct, frozen=True):
    uuid: str
    profile: str
    """As in `1g.10gb`. A name overstates the size."""
    memory_bytes: int
    start: int | None = None
    """The first memory slice of its cut. Only a privileged agent knows it."""


def owns_its_memory(instance: MigInstance) -> bool:
    """Say whether its memory is its own. One such as `1c.3g.20gb` shares it with other compute instances."""
    return "c." not in instance.profile[:4]


class Cut(Struct, frozen=True, omit_defaults=True):
    """A cut is a run of memory slices, which NVIDIA calls a GPU instance.

    Unlike a UUID, it outlasts a reboot.
    """

    profile: str
    start: int
    size: int
    ours: bool = False
    """Hirsel may destroy it. The agent sets this."""

    def clashes(self, other: Cut) -> bool:
        """Say whether the two overlap, or both want the card's one set of media engines."""
        overlap = self.start < other.start + other.size and other.start < self.start + self.size
        return overlap or ("+me" in self.profile and "+me" in other.profile)


class MigProfile(Struct, frozen=True):
    name: str
    memory_bytes: int
    size: int
    """In memory slices."""
    starts: tuple[int, ...]
    most: int

    def at(self, start: int) -> Cut:
        return Cut(self.name, start, self.size)


class VgpuType(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    """As in `nvidia-357`."""
    name: str | None = None
    memory_bytes: int | None = None
    heads: int | None = None
    frame_rate_limit: int | None = None
    max_resolution: str | None = None
    max_instances: int | None = None
    available: int = 0
    """How many more the driver would make on this card now."""

    def is_called(self, name: str) -> bool:
        """Say whether this is its id or its name."""
        return name == self.id or (self.name is not None and short_name(name) == short_name(self.name))


def short_name(name: str) -> str:
    """Return a vGPU type's name in lower case, and without the brand that people leave out."""
    return " ".join(name.lower().split()).removeprefix("grid ").removeprefix("nvidia ")


class Vgpu(Struct, frozen=True, omit_defaults=True):
    device: str
    """Its UUID or, under vendor VFIO, the PCI address of its function."""
    type: str
    address: str | None = None
    """The card, or the virtual function, that it was made on."""
    spare: bool = False
    """The administrator made it for Hirsel to hand out. The agent sets this."""
