"""What is free on a node, with no names in it, so that nodes in the same state are judged once."""

from __future__ import annotations

from msgspec import Struct

from hirsel.model.jobs.spec import GpuRequest, ResourceRequest
from hirsel.scheduling.resources.capacity import Capacity, CardCapacity, fractions_beside, is_model


class CardShape(Struct, frozen=True, order=True, cache_hash=True):
    """An undivided card. The lower is given first, as with `CardCapacity.order`."""

    whole: bool
    free_bytes: int
    memory_bytes: int
    slack_bytes: int
    model: str
    desktop_bytes: int = 0
    integrated: bool = False

    def serves(self, gpu: GpuRequest, models: tuple[str, ...], ram_bytes: int = 0) -> bool:
        if not is_model(self.model, models) or not is_model(self.model, gpu.models):
            return False
        if gpu.whole:
            return self.whole
        if self.integrated and ram_bytes and self._size(gpu) + ram_bytes > self.free_bytes + self.slack_bytes:
            return False
        if gpu.millionths and self.desktop_bytes:
            return fractions_beside(self.desktop_bytes, gpu, self.memory_bytes, self.free_bytes)[0] > 0
        slack = self.slack_bytes if gpu.millionths else 0
        return self.free_bytes + slack >= max(1, gpu.bytes_on(self.memory_bytes))

    def after(self, gpu: GpuRequest) -> CardShape:
        left = self.free_bytes - self._size(gpu)
        return CardShape(
            False, left, self.memory_bytes, self.slack_bytes, self.model, self.desktop_bytes, self.integrated
        )

    def _size(self, gpu: GpuRequest) -> int:
        if gpu.millionths and self.desktop_bytes:
            return fractions_beside(self.desktop_bytes, gpu, self.memory_bytes, self.free_bytes)[1]
        return gpu.bytes_on(self.memory_bytes)


class NodeShape(Struct, frozen=True, cache_hash=True):
    millicpus: int
    memory_bytes: int
    cards: tuple[CardShape, ...]
    """In order, and without those that are full."""
    has_cards: bool

    def holds(self, needs: ResourceRequest) -> bool:
        """It has the CPUs and the RAM for one rank."""
        return needs.millicpus <= self.millicpus and needs.memory_bytes <= self.memory_bytes


def card_shape(capacity: CardCapacity) -> CardShape:
    card = capacity.card
    return CardShape(
        capacity.whole,
        capacity.free_bytes,
        card.memory_bytes,
        capacity.slack_bytes,
        card.model,
        capacity.desktop_bytes,
        card.integrated,
    )


def shape_of(capacity: Capacity) -> NodeShape:
    cards = [
        card_shape(card)
        for card in capacity.cards
        if not card.instance and (card.whole or card.free_bytes + card.slack_bytes > 0)
    ]
    has_cards = bool(capacity.cards or capacity.partitioners)
    return NodeShape(
        max(0, capacity.millicpus), max(0, capacity.memory_bytes), tuple(sorted(cards)), has_cards
    )


def has_slices(capacity: Capacity) -> bool:
    """It has MIG instances or can make some, of which its shape says nothing."""
    return bool(capacity.partitioners) or any(card.instance for card in capacity.cards)


def has_shape(gpu: GpuRequest) -> bool:
    """Undivided cards can serve it."""
    return not gpu.only_mig and not gpu.for_guests
