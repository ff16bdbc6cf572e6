"""A shape is what is free on a node, with no names in it, so that nodes in one state are scored once."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from hirsel.model.jobs.spec import GpuRequest
from hirsel.scheduling.resources.capacity import Capacity, CardCapacity, is_model, shares_that_fit


class CardShape(Struct, frozen=True, order=True, cache_hash=True):
    """This is what is free on an undivided card. The lower is given first, as with `CardCapacity.order`."""

    whole: bool
    free_bytes: int
    memory_bytes: int
    slack_bytes: int
    model: str
    desktop_bytes: int = 0
    integrated: bool = False
    vendor: str = ""

    def serves(self, gpu: GpuRequest, models: tuple[str, ...], ram_bytes: int = 0) -> bool:
        if not is_model(self.model, models) or not is_model(self.model, gpu.models):
            return False
        if gpu.whole:
            return self.whole
        count, size = self._shares(gpu)
        if self.integrated and ram_bytes and size + ram_bytes > self.free_bytes + self.slack_bytes:
            return False
        return count > 0

    def after(self, gpu: GpuRequest) -> CardShape:
        return replace(self, whole=False, free_bytes=self.free_bytes - self._shares(gpu)[1])

    def _shares(self, gpu: GpuRequest) -> tuple[int, int]:
        return shares_that_fit(gpu, self.memory_bytes, self.free_bytes, self.slack_bytes, self.desktop_bytes)


class NodeShape(Struct, frozen=True, cache_hash=True):
    """This is what is free on a node. Nodes of equal shape are interchangeable for a lone rank."""

    millicpus: int
    memory_bytes: int
    cards: tuple[CardShape, ...]
    """The cards are sorted, and those that are full are left out."""
    has_cards: bool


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
        card.vendor,
    )


def shape_of(capacity: Capacity) -> NodeShape:
    undivided = (card for card in capacity.cards if not card.instance)
    cards = sorted(card_shape(one) for one in undivided if one.whole or one.free_bytes + one.slack_bytes > 0)
    has_cards = bool(capacity.cards or capacity.partitioners)
    return NodeShape(max(0, capacity.millicpus), max(0, capacity.memory_bytes), tuple(cards), has_cards)


def has_slices(capacity: Capacity) -> bool:
    """Say whether a node has MIG instances or can make some, of which its shape says nothing."""
    return bool(capacity.partitioners) or any(card.instance for card in capacity.cards)


def has_shape(gpu: GpuRequest) -> bool:
    """Say whether undivided cards can serve the request."""
    return not gpu.only_mig and not gpu.for_guests
