"""This module says how many ranks fit in a node's capacity, and which cards they would take."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import Any, Literal

from hirsel.model.gpus.cards import Card
from hirsel.model.gpus.partitions import MigInstance, owns_its_memory
from hirsel.model.jobs.spec import GpuRequest, ResourceRequest
from hirsel.model.records import DeviceAssignment, NodeInfo, Placement
from hirsel.scheduling.resources.memo import memoized
from hirsel.scheduling.resources.partitions import Offer, Partitioner


@dataclass(slots=True)
class CardCapacity:
    """This is what is free of a card, of a fixed MIG instance, or of a slice that a partitioner offers."""

    card: Card
    free_bytes: int
    whole: bool
    """The card could be given out whole."""
    slack_bytes: int = 0
    """Fractions overlook this much foreign use, too small to matter, so that two halves make a card."""
    load: float = 0.0
    """In the capacity of a node as if drained, this is the part of the card that is leased now."""
    instance: MigInstance | None = None
    offer: Offer | None = None
    desktop_bytes: int = 0
    """The memory that is in use with nobody computing. A fraction is a part of what this leaves."""

    @property
    def uuid(self) -> str:
        return (self.offer.lease if self.offer else self.instance or self.card).uuid

    @property
    def order(self) -> tuple[Any, ...]:
        """The lower is given first: a card already cut, and then the tightest."""
        return self.load, self.whole, self.free_bytes, self.offer.order if self.offer else ()

    @property
    def memory_bytes(self) -> int:
        return (self.instance or self.card).memory_bytes

    def could_serve(self, gpu: GpuRequest) -> bool:
        """Say whether it is of the right kind, whether or not it is free."""
        return gpu.is_met_by(self.instance) if self.instance else not gpu.only_mig and not gpu.for_guests

    def lease(self, gpu: GpuRequest) -> DeviceAssignment:
        card = self.card
        if self.offer:
            return self.offer.lease
        if instance := self.instance:
            start = instance.start if owns_its_memory(instance) else None
            return DeviceAssignment(
                self.uuid, card.uuid, "mig", self.memory_bytes, card.simulated, instance.profile, start
            )
        kind: Literal["whole", "share"] = "whole" if gpu.whole else "share"
        _, size = shares_that_fit(gpu, card.memory_bytes, self.free_bytes, 0, self.desktop_bytes)
        return DeviceAssignment(card.uuid, card.uuid, kind, size, card.simulated)

    def shares(self, gpu: GpuRequest) -> int:
        """Return how many ranks it could serve."""
        if self.offer:
            return 1
        if not self.could_serve(gpu):
            return 0
        if self.instance:
            return int(self.free_bytes >= self.memory_bytes)
        if gpu.whole:
            return int(self.whole)
        size = self.card.memory_bytes
        count, _ = shares_that_fit(gpu, size, self.free_bytes, self.slack_bytes, self.desktop_bytes)
        return 1 if count > 1 and self.card.exclusive else count


def shares_that_fit(
    gpu: GpuRequest, card_bytes: int, free_bytes: int, slack_bytes: int, desktop_bytes: int
) -> tuple[int, int]:
    """Return how many leases of a request fit in an undivided card's free memory, and the size of each.

    A desktop that has grown since the first half was leased leaves a little less than a half. The second
    lease then gives up as much as an eighth, so that it need not wait and is promised only what is there.
    """
    if not (gpu.millionths and desktop_bytes):
        size = gpu.bytes_on(card_bytes)
        return max(0, free_bytes + (slack_bytes if gpu.millionths else 0)) // max(1, size), size
    size = max(1, gpu.bytes_on(card_bytes - desktop_bytes))
    count = max(0, free_bytes + min(size // 8, desktop_bytes // 2)) // size
    return count, min(size, free_bytes // count) if count else size


@dataclass(slots=True)
class Capacity:
    """A capacity is a snapshot of what one node has to give. It never changes, so it caches its answers."""

    info: NodeInfo
    millicpus: int
    memory_bytes: int
    cards: list[CardCapacity]
    partitioners: list[Partitioner] = field(default_factory=list)
    load: float = 0.0
    _answers: dict[object, Any] = field(default_factory=dict, init=False)
    _free: Counter[str] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        for capacity in self.cards:
            if capacity.card.integrated:
                self.memory_bytes = min(self.memory_bytes, max(0, capacity.free_bytes + capacity.slack_bytes))

    @memoized
    def ranks_that_fit(self, needs: ResourceRequest) -> int:
        """Return how many of the job's ranks fit, taking its GPU as required."""
        ranks = needs.ranks
        if needs.millicpus:
            ranks = min(ranks, self.millicpus // needs.millicpus)
        if needs.memory_bytes:
            ranks = min(ranks, self.memory_bytes // needs.memory_bytes)
        if (gpu := needs.gpu) and ranks > 0:
            if not (usable := self.usable(needs, gpu)):
                return 0
            ranks = min(ranks, max(_ranks_on(cards, needs, gpu) for cards in by_vendor(usable)))
        return max(ranks, 0)

    @memoized
    def tightness(self, needs: ResourceRequest) -> tuple[Any, ...]:
        """Return a key that fills the lowest first, so whole cards and nodes stay free. A rank must fit."""
        first = self._cards_for(needs, needs.gpu, 1)[0].order if needs.gpu else bool(self.cards)
        return self.load, first, sum(card.whole for card in self.cards), self.millicpus

    def matching(self, needs: ResourceRequest) -> list[CardCapacity]:
        if not needs.models and not (needs.gpu and needs.gpu.models):
            return self.cards
        return [capacity for capacity in self.cards if allows(needs, capacity.card)]

    def kinds(self) -> list[CardCapacity]:
        """Return the node's cards and instances, and one instance of each profile that could be made."""
        made = ((each.card, instance) for each in self.partitioners for instance in each.kinds())
        return self.cards + [CardCapacity(card, one.memory_bytes, False, instance=one) for card, one in made]

    def usable(self, needs: ResourceRequest, gpu: GpuRequest) -> list[CardCapacity]:
        """Return what could serve a rank, best first, of any vendor. None of them excludes another."""
        cards = [card for card in self.matching(needs) if card.shares(gpu)]
        for partitioner in self.partitioners:
            for offer in partitioner.offers(gpu) if allows(needs, partitioner.card) else ():
                size = offer.lease.memory_bytes
                cards.append(CardCapacity(partitioner.card, size, False, load=offer.load, offer=offer))
        return sorted(cards, key=attrgetter("order"))

    @memoized
    def count(self, gpu: GpuRequest) -> int:
        """Return how many holders the node could serve, if they asked one after another."""
        return sum(_holders_on(cards, gpu) for cards in by_vendor(self.usable(ResourceRequest(gpu=gpu), gpu)))

    def free_on_cut_cards(self) -> Counter[str]:
        """Return, by card, the most bytes that one kind of slice would give."""
        if self._free is not None:
            return self._free
        free = self._free = Counter()
        for each in self.cards:
            free[each.card.uuid] += each.free_bytes
        for partitioner in self.partitioners:
            card = partitioner.card
            kinds = [GpuRequest(profile=profile.name) for profile in card.mig_profiles]
            kinds += [GpuRequest(vgpu=kind.id) for kind in card.vgpu_types] or [GpuRequest(passthrough=True)]
            sums = (sum(offer.lease.memory_bytes for offer in partitioner.offers(kind)) for kind in kinds)
            free[card.uuid] += max(sums)
        return free

    def places(self, needs: ResourceRequest, ranks: int) -> list[Placement]:
        """Return placements for that many ranks, which must be no more than `ranks_that_fit`."""
        gpu, node = needs.gpu, self.info.id
        if gpu is None:
            return [Placement(node, needs.millicpus, needs.memory_bytes)] * ranks
        usable, wanted = self._cards_for(needs, gpu, ranks), ranks * gpu.cards
        chosen = _best_linked(usable, wanted) if wanted <= len(usable) else _doubled_up(usable, gpu, wanted)
        leases = [each.lease(gpu) for each in sorted(chosen, key=attrgetter("card.index"))]
        groups = (tuple(leases[at : at + gpu.cards]) for at in range(0, wanted, gpu.cards))
        return [Placement(node, needs.millicpus, needs.memory_bytes, own, gpu.offering) for own in groups]

    def _cards_for(self, needs: ResourceRequest, gpu: GpuRequest, ranks: int) -> list[CardCapacity]:
        """Return the usable cards of one vendor: of those that can serve the ranks, the one with the best."""
        *others, last = by_vendor(self.usable(needs, gpu))
        return next((cards for cards in others if _ranks_on(cards, needs, gpu) >= ranks), last)


def by_vendor(cards: list[CardCapacity]) -> list[list[CardCapacity]]:
    """Split cards by vendor, keeping their order. There is always one list, though it may be empty.

    A job's ranks on one node see each other's cards, so they all take theirs from one of these lists.
    """
    if len({each.card.vendor for each in cards}) < 2:
        return [cards]
    vendors = dict.fromkeys(each.card.vendor for each in cards)
    return [[each for each in cards if each.card.vendor == vendor] for vendor in vendors]


def most_of_one_vendor(cards: list[CardCapacity]) -> int:
    return max(map(len, by_vendor(cards)))


def _ranks_on(cards: list[CardCapacity], needs: ResourceRequest, gpu: GpuRequest) -> int:
    """Return how many of a job's ranks these usable cards could serve."""
    ranks = (sum(card.shares(gpu) for card in cards) if needs.share_cards else len(cards)) // gpu.cards
    for card in cards if needs.memory_bytes else ():
        if card.card.integrated and not gpu.whole:  # a whole card's lease covers its RAM
            each = card.lease(gpu).memory_bytes + needs.memory_bytes
            ranks = min(ranks, (card.free_bytes + card.slack_bytes) // each)
    return ranks


def _holders_on(cards: list[CardCapacity], gpu: GpuRequest) -> int:
    """Return how many separate holders these usable cards could serve."""
    left = {id(card): card.shares(gpu) for card in cards}
    if gpu.cards == 1 or max(left.values(), default=1) == 1:
        return sum(left.values()) // gpu.cards
    served = 0
    while len(cards) >= gpu.cards:  # each holder's shares are on different cards
        chosen = _best_linked(cards, gpu.cards)
        served += (holders := min(left[id(card)] for card in chosen))
        left |= {id(card): left[id(card)] - holders for card in chosen}
        cards = [card for card in cards if left[id(card)]]
    return served


def _best_linked(cards: list[CardCapacity], wanted: int) -> list[CardCapacity]:
    """Return the set with the most NVLinks within it, grown greedily from each card in turn."""
    if wanted in (1, len(cards)) or not any(each.card.nvlink_peers for each in cards if not each.offer):
        return cards[:wanted]
    best, most = cards[:wanted], 0
    for seed in cards:
        group, members, links = [seed], {seed.uuid}, 0
        while len(group) < wanted:
            others = (capacity for capacity in cards if capacity.uuid not in members)
            closest = max(others, key=lambda capacity: len(members.intersection(capacity.card.nvlink_peers)))
            links += len(members.intersection(closest.card.nvlink_peers))
            group.append(closest)
            members.add(closest.uuid)
        if links > most:
            best, most = group, links
    return best


def _doubled_up(cards: list[CardCapacity], gpu: GpuRequest, wanted: int) -> list[CardCapacity]:
    """Deal out more ranks than there are cards, as evenly as the cards' free memory allows."""
    turns = [(turn, at) for at, card in enumerate(cards) for turn in range(min(card.shares(gpu), wanted))]
    return [cards[at] for _, at in sorted(turns)[:wanted]]


def allows(needs: ResourceRequest, card: Card) -> bool:
    """Say whether the card is of a model that both the job and its offering allow."""
    return is_model(card.model, needs.models) and (not needs.gpu or is_model(card.model, needs.gpu.models))


@lru_cache(maxsize=4096)
def is_model(model: str, wanted: tuple[str, ...]) -> bool:
    """Match whole words, so `a10` is not an A100, and `a100-80gb` is an `NVIDIA A100-SXM4-80GB`."""
    have = model_words(model)
    joined = {have[at - 1] + have[at] for at in range(1, len(have))}  # `rtx3090`
    return not wanted or any(words and set(words) <= joined.union(have) for words in map(model_words, wanted))


def model_words(model: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", model.lower())


def is_allowed(info: NodeInfo, on: tuple[str, ...]) -> bool:
    """Say whether a node meets `--on`: any of the names given, and for each label, any of its values."""
    if not on:
        return True
    wanted: dict[str | None, list[str]] = {}
    for term in on:
        label, equals, value = term.partition("=")
        wanted.setdefault(label if equals else None, []).append(value if equals else term)
    return all(
        (info.name if label is None else info.labels.get(label)) in values for label, values in wanted.items()
    )
