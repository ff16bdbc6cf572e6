"""A slot is one lease that Kubernetes holds, with the ids that it is advertised by."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from hirsel.kubernetes.resources import Resource
from hirsel.model.gpus.cards import Card
from hirsel.model.gpus.vendors import Binding
from hirsel.model.units import MIB


class Slice(Struct, frozen=True, kw_only=True):
    """A slice is what a slot has of one card."""

    uuid: str
    card_uuid: str
    kind: str
    memory_bytes: int
    profile: str | None = None
    start: int | None = None
    simulated: bool = False
    card_bytes: int = 0
    binding: Binding | None = None
    """This is the card's binding. NVIDIA's cards have none."""
    cdi_kind: str | None = None
    """A CDI file lists its MIG instance under this kind."""


class Slot(Struct, frozen=True, kw_only=True):
    """A slot is one lease of the pool, which pods get whole or in units of memory."""

    lease: str
    resource: str
    key: str
    """This is the key of the resource that it was leased for."""
    number: int
    slices: tuple[Slice, ...]
    problem: str | None = None
    """This says what is wrong with its card or its instance."""
    unlisted: str | None = None
    """This says why no CDI file lists its instance, where the runtime needs one to."""

    @property
    def unit(self) -> int:
        return int(self.key.partition("/")[2])

    @property
    def stem(self) -> str:
        """Return its id, or the start of each. It names the card, and holds nothing that a reboot changes."""
        card = zlib.crc32(self.slices[0].card_uuid.encode())
        return f"{card:08x}-{self.unit}m" if self.unit else f"{card:08x}-{self.number}"

    @property
    def name(self) -> str:
        return f"{self.resource} {self.stem}"

    @property
    def uuids(self) -> tuple[str, ...]:
        return tuple(each.uuid for each in self.slices)

    @property
    def is_mig(self) -> bool:
        return any(each.kind == "mig" for each in self.slices)

    def ids(self) -> list[str]:
        stem, unit = self.stem, self.unit * MIB
        return [f"{stem}-{at}" for at in range(self.slices[0].memory_bytes // unit)] if unit else [stem]


def token_for(node: str, resource: Resource, number: int) -> str:
    """Return all that is needed to know the slot again, even if the plugin's own file is lost."""
    return f"{node}/{resource.key}/{number}"


def slot_of(lease: Mapping[str, Any]) -> Slot | None:
    """Return the lease as a slot, or `None` if no plugin took it."""
    parts = (lease["token"] or "").split("/")
    if len(parts) != 4 or not (parts[2].isdecimal() and parts[3].isdecimal()):
        return None
    fields = set(Slice.__struct_fields__)
    slices = tuple(Slice(**{key: gpu[key] for key in fields & gpu.keys()}) for gpu in lease["gpus"])
    key, number = "/".join(parts[1:3]), int(parts[3])
    return Slot(lease=lease["id"], resource=lease["holder"], key=key, number=number, slices=slices)


def as_found(slot: Slot, cards: Sequence[Card]) -> Slot:
    """Return the slot with its health, and with the UUIDs that its MIG instances have now."""
    slices, problem = [], None
    for each in slot.slices:
        card = next((card for card in cards if card.uuid == each.card_uuid), None)
        if card is None:
            problem = f"the card {each.card_uuid} is missing"
        elif card.problem:
            problem = f"card {card.index} is unhealthy: {card.problem}"
        elif each.kind != "mig" and not card.undivided:
            problem = f"card {card.index} has been put in MIG mode, or given to guests"
        elif each.kind == "mig" and all(instance.uuid != each.uuid for instance in card.instances):
            if each.start is not None and (instance := card.instance_at(each.profile, each.start)):
                each = replace(each, uuid=instance.uuid)
            else:
                problem = f"its MIG instance on card {card.index} is missing"
        slices.append(replace(each, card_bytes=card.total_bytes, binding=card.binding) if card else each)
    slices = [replace(each, cdi_kind=None) for each in slices]
    return replace(slot, slices=tuple(slices), problem=problem, unlisted=None)
