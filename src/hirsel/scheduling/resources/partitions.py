"""This module says what a card whose slices are made on demand could give for a request."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from hirsel.model.gpus.cards import Card
from hirsel.model.gpus.partitions import Cut, MigInstance, MigProfile, Vgpu, VgpuType
from hirsel.model.jobs.spec import GpuRequest
from hirsel.model.records import DeviceAssignment
from hirsel.scheduling.resources.memo import memoized
from hirsel.scheduling.resources.mig_layouts import compute_slices, full_layouts, is_plain, mask_of, slices_of


class Offer(NamedTuple):
    """An offer is one slice that a card has or could make."""

    lease: DeviceAssignment
    order: tuple[int, ...]
    """Among equal slices, the lower is given first. It never falls along one card's offers."""
    load: float = 0.0
    """On a node as if drained, this is how much of the slice is held now."""


@dataclass(frozen=True, slots=True)
class Partitioner:
    """A partitioner plans the slices of one partitionable card. It changes no hardware."""

    card: Card

    def offers(self, gpu: GpuRequest, /) -> Iterable[Offer]:
        """Yield what the card would give to such requests, one after another, until it is full."""
        raise NotImplementedError

    def kinds(self) -> Iterable[MigInstance]:
        """Return one of each kind of instance that a job could get."""
        return ()

    def fits(self, lease: DeviceAssignment) -> bool:
        """Say whether the card could give a job this very lease."""
        return False

    def without(self, leases: Iterable[DeviceAssignment]) -> Partitioner:
        """Return what is left once these leases of a job are set aside."""
        return self


def cut_of(card: Card, lease: DeviceAssignment) -> Cut | None:
    profile = card.profile(lease.profile) if lease.card_uuid == card.uuid else None
    return profile.at(lease.start) if profile and lease.start is not None else None


@dataclass(frozen=True, slots=True)
class MigPartitioner(Partitioner):
    """This partitioner plans MIG instances so that the most layouts stay possible."""

    busy: frozenset[Cut]
    """These instances must stay. Any other instance is Hirsel's own and idle, and makes way."""
    leaving: frozenset[Cut] = frozenset()
    """On a node as if drained, these are the instances that are busy now."""
    _answers: dict[object, list[Offer]] = field(default_factory=dict, init=False, compare=False)

    @memoized
    def offers(self, gpu: GpuRequest) -> list[Offer]:
        card, idle, leaving = self.card, self._idle(), mask_of(self.leaving)
        wanted, cuttable = _profiles_for(card.mig_profiles, gpu), card.cut_problem is None
        taken = mask_of(self.busy).bit_count()
        offers, order, load = [], (-taken, 0), 0.0
        for profile, start, kept in _plan(card.mig_profiles, wanted, self.busy, idle, self.leaving, cuttable):
            instance = card.instance_at(profile.name, start) if kept else None
            uuid = instance.uuid if instance else f"{card.uuid}/{profile.name}@{start}"
            lease = DeviceAssignment(
                uuid, card.uuid, "mig", profile.memory_bytes, card.simulated, profile.name, start
            )
            order = max(order, (-taken, not kept))
            load = max(load, (slices_of(profile.at(start)) & leaving).bit_count() / profile.size)
            offers.append(Offer(lease, order, load))
        return offers

    def kinds(self) -> list[MigInstance]:
        return [
            MigInstance(self.card.uuid, profile.name, profile.memory_bytes)
            for profile in self.card.mig_profiles
            if self.offers(GpuRequest(profile=profile.name))
        ]

    def fits(self, lease: DeviceAssignment) -> bool:
        cut = cut_of(self.card, lease)
        if cut is None or any(map(cut.clashes, self.busy)):
            return False
        return self.card.cut_problem is None or cut in self._idle()

    def without(self, leases: Iterable[DeviceAssignment]) -> MigPartitioner:
        kept = [cut for lease in leases if (cut := cut_of(self.card, lease))]
        return MigPartitioner(self.card, self.busy.union(kept), self.leaving) if kept else self

    def _idle(self) -> frozenset[Cut]:
        whole = {(instance.profile, instance.start) for instance in self.card.instances}
        ready = (cut for cut in self.card.cuts if cut.ours and (cut.profile, cut.start) in whole)
        return frozenset(Cut(cut.profile, cut.start, cut.size) for cut in ready) - self.busy


@lru_cache(maxsize=1024)
def _profiles_for(profiles: tuple[MigProfile, ...], gpu: GpuRequest) -> tuple[MigProfile, ...]:
    if gpu.memory_bytes is None:
        return tuple(profile for profile in profiles if profile.name == gpu.profile)
    large = [each for each in profiles if is_plain(each) and each.memory_bytes >= gpu.memory_bytes]
    return tuple(profile for profile in large if profile.size == min(each.size for each in large))


@lru_cache(maxsize=8192)
def _plan(
    profiles: tuple[MigProfile, ...],
    wanted: tuple[MigProfile, ...],
    busy: frozenset[Cut],
    idle: frozenset[Cut],
    leaving: frozenset[Cut],
    cuttable: bool,
) -> tuple[tuple[MigProfile, int, bool], ...]:
    """Return each next instance's profile and start, and whether it is there already.

    It goes where the most full layouts stay within reach, and among such places, where an idle one stands.
    """
    choices = []
    for profile in wanted:
        if sum(cut.profile == profile.name for cut in busy) >= profile.most:
            continue
        for cut in map(profile.at, profile.starts):
            if (cuttable or cut in idle) and not any(map(cut.clashes, busy)):
                merit = (
                    (slices_of(cut) & mask_of(leaving)).bit_count(),
                    -full_layouts(profiles, mask_of(busy) | slices_of(cut)),
                    cut not in idle,
                    -compute_slices(profile),
                    sum(map(cut.clashes, idle)),
                    -cut.start,
                )
                choices.append((merit, profile, cut))
    if not choices:
        return ()
    _, profile, cut = min(choices, key=lambda choice: choice[0])
    spared = frozenset(other for other in idle if not cut.clashes(other))
    rest = _plan(profiles, wanted, busy | {cut}, spared, leaving, cuttable)
    return (profile, cut.start, cut in idle), *rest


@dataclass(frozen=True, slots=True)
class GuestPartitioner(Partitioner):
    """This partitioner plans what guests get of a card: vGPUs, or the whole of it by passthrough."""

    lent: tuple[DeviceAssignment, ...]
    claimed: frozenset[str]
    """These devices are in guests' definitions, whoever put them there."""

    def offers(self, gpu: GpuRequest) -> Iterator[Offer]:
        card = self.card
        whole = card.for_guests == "whole" and not card.cut_problem
        if gpu.passthrough and whole and self.is_free(card.pci_address or ""):
            size, address = card.memory_bytes, card.pci_address
            lease = DeviceAssignment(
                card.uuid, card.uuid, "whole", size, bus="pci", address=address, card_address=address
            )
            yield Offer(lease, ())
        if kind := card.vgpu_type(gpu.vgpu):
            for vgpu in card.vgpus:
                if vgpu.spare and vgpu.type == kind.id and self.is_free(vgpu.device):
                    yield Offer(self.lease_of(vgpu), (0,))
            # A card that is in use fills first, which keeps the others free for other sizes.
            order = (1, -len(card.vgpus) - len(self._unmade()))
            yield from (Offer(self._lease(kind.id, "", at), order) for at in self._addresses(kind))

    def is_free(self, device: str) -> bool:
        return device not in self.claimed and all(lease.device != device for lease in self.lent)

    def lease_of(self, vgpu: Vgpu) -> DeviceAssignment:
        """Return the lease of a vGPU that exists."""
        return self._lease(vgpu.type, vgpu.device, vgpu.address, borrowed=True)

    def _lease(self, type: str, uuid: str, address: str | None, borrowed: bool = False) -> DeviceAssignment:
        card, kind = self.card, self.card.vgpu_type(type)
        return DeviceAssignment(
            uuid,
            card.uuid,
            "vgpu",
            (kind and kind.memory_bytes) or 0,
            card.simulated,
            profile=type,
            bus="mdev" if card.for_guests == "mdev" else "pci",
            address=address,
            card_address=card.pci_address,
            borrowed=borrowed,
        )

    def _unmade(self) -> list[DeviceAssignment]:
        made = {vgpu.device for vgpu in self.card.vgpus}
        return [lease for lease in self.lent if lease.device not in made]

    def _addresses(self, kind: VgpuType) -> list[str | None]:
        """Return where further vGPUs would be made. A card holds one size at a time."""
        card, unmade = self.card, self._unmade()
        # Where the size of a vGPU that exists is unknown, the driver's count has the last word.
        clash = any(_same_size(kind, card.vgpu_type(vgpu.type)) is False for vgpu in card.vgpus)
        alike = all(_same_size(kind, card.vgpu_type(lease.profile)) for lease in unmade)
        if card.cut_problem or clash or not alike:
            return []
        capacity = kind.available - len(unmade)
        if kind.max_instances is not None:
            capacity = min(capacity, kind.max_instances - len(card.vgpus) - len(unmade))
        if card.functions is None:
            return [card.pci_address] * capacity
        taken = self.claimed | {lease.address for lease in self.lent}
        free: list[str | None] = [function for function in card.functions if function not in taken]
        return free[: max(capacity, 0)]


def _same_size(kind: VgpuType, other: VgpuType | None) -> bool | None:
    if other is not None and other.id == kind.id:
        return True
    if other is None or None in (kind.memory_bytes, other.memory_bytes):
        return None
    return kind.memory_bytes == other.memory_bytes
