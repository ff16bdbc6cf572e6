"""What a node's free GPU is worth to the jobs to come, and how much of that a placement destroys.

Worth is in bytes of GPU memory, and has three parts:

- what each kind of job could reach: the free memory of the cards that it fits on, if it fits the node;
- how much of that the node's CPUs and RAM could feed, if only that kind came;
- how much of all the free memory they could feed, if the kinds came mixed.

The first alone is the measure of Weng et al., "Beware of Fragmentation". It sees that a card is stranded
only when the last CPU goes, and the other two see that coming.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hirsel.model.jobs.spec import GpuRequest, ResourceRequest
from hirsel.scheduling.placement.node_shapes import CardShape, NodeShape
from hirsel.scheduling.placement.workload_mix import Kind

FED_ALONE, FED_MIXED = 0.25, 0.5
"""The weights of the second and third parts, where the first has 1."""
FULLER = 0.001
"""Added to a loss for each free byte, so that among near equals the fuller node is filled."""

Array = NDArray[np.float64]
Cards = tuple[CardShape, ...]


class Choice(NamedTuple):
    loss: int
    cards: Cards


class FragmentationScorer:
    """Holds for one mix.

    A tally has a column for each kind, and four rows that add up over cards: the bytes within its reach,
    the cards that it fits on, the bytes that it would take of those, and all free bytes.
    """

    def __init__(self, kinds: Mapping[Kind, float], card_bytes: int) -> None:
        """`card_bytes` is the size of the pool's usual card."""
        self.kinds = kinds
        self._weights = np.array(list(kinds.values()))
        self._cards = np.array([kind.gpu.cards for kind in kinds], float)
        self._millicpus = np.array([kind.millicpus for kind in kinds], float)
        self._memory_bytes = np.array([kind.memory_bytes for kind in kinds], float)
        sizes = self._cards * [kind.gpu.bytes_on(card_bytes) for kind in kinds]
        mean_size = max(1.0, (sizes * self._weights).sum())
        self._millicpus_a_byte = (self._millicpus * self._weights).sum() / mean_size
        self._memory_a_byte = (self._memory_bytes * self._weights).sum() / mean_size
        self._nothing = np.zeros((4, len(kinds)))
        self._takes: dict[tuple[str, int], tuple[Array, Array]] = {}
        self._card_tallies: dict[CardShape, Array] = {}
        self._changes: dict[tuple[Cards, GpuRequest | None], Array] = {}
        self._nodes: dict[NodeShape, tuple[Array, float, int]] = {}

    def forget_if_over(self, most: int) -> None:
        for cache in (self._takes, self._card_tallies, self._changes, self._nodes):
            if len(cache) > most:
                cache.clear()

    def choose(
        self, needs: ResourceRequest, options: Sequence[tuple[NodeShape, Sequence[Cards]]]
    ) -> list[Choice]:
        """For each shape, which of its sets of cards one rank should take."""
        self._meet([shape for shape, _ in options if shape not in self._nodes])
        tallies, changes, millicpus, memory_bytes = [], [], [], []
        for shape, sets in options:
            tallies += [self._nodes[shape][0]] * len(sets)
            changes += [self._change(cards, needs.gpu) for cards in sets]
            millicpus += [shape.millicpus - needs.millicpus] * len(sets)
            memory_bytes += [shape.memory_bytes - needs.memory_bytes] * len(sets)
        left = self._score(np.array(tallies) + np.array(changes), millicpus, memory_bytes)
        choices, at = [], 0
        for shape, sets in options:
            _, before, free_bytes = self._nodes[shape]
            own, at = left[at : at + len(sets)], at + len(sets)
            most = max(own)
            choices.append(Choice(round(before - most + FULLER * free_bytes), sets[own.index(most)]))
        return choices

    def _meet(self, shapes: list[NodeShape]) -> None:
        if shapes:
            tallies = [sum(map(self._tally, shape.cards), self._nothing) for shape in shapes]
            scores = self._score(
                np.array(tallies), [s.millicpus for s in shapes], [s.memory_bytes for s in shapes]
            )
            for shape, tally, score in zip(shapes, tallies, scores, strict=True):
                self._nodes[shape] = tally, score, int(tally[3, 0])

    def _score(self, tallies: Array, millicpus: list[int], memory_bytes: list[int]) -> list[float]:
        reach, cards, taken, free = tallies.transpose(1, 0, 2)
        cpus, memory = np.array(millicpus, float), np.array(memory_bytes, float)
        ranks = np.minimum(
            _times(cpus[:, None], self._millicpus), _times(memory[:, None], self._memory_bytes)
        )
        reach = reach * ((ranks >= 1) & (cards >= self._cards))
        alone = np.minimum(reach, ranks * self._cards * taken / np.maximum(cards, 1))
        mixed = np.minimum(_times(cpus, self._millicpus_a_byte), _times(memory, self._memory_a_byte))
        score = ((reach + FED_ALONE * alone) * self._weights).sum(axis=1)
        rounded: list[float] = np.rint(score + FED_MIXED * np.minimum(free[:, 0], mixed)).tolist()
        return rounded

    def _change(self, cards: Cards, gpu: GpuRequest | None) -> Array:
        if (change := self._changes.get((cards, gpu))) is None:
            steps = (self._tally(card.after(gpu)) - self._tally(card) for card in cards if gpu)
            change = self._changes[cards, gpu] = sum(steps, self._nothing)
        return change

    def _tally(self, card: CardShape) -> Array:
        if (tally := self._card_tallies.get(card)) is None:
            takes, whole = self._takes_of(card)
            free = max(0, card.free_bytes)
            fits = (takes >= 0) & np.where(whole, card.whole, takes <= free + card.slack_bytes)
            rows = [fits * float(free), fits, fits * takes, self._nothing[0] + free]
            tally = self._card_tallies[card] = np.array(rows)
        return tally

    def _takes_of(self, card: CardShape) -> tuple[Array, Array]:
        """What each kind takes of such a card, or -1 if it may not use it, and whether it needs it whole."""
        key = card.model, card.memory_bytes
        if key not in self._takes:
            empty = CardShape(True, card.memory_bytes, card.memory_bytes, 0, card.model)
            takes = [
                kind.gpu.bytes_on(card.memory_bytes) if empty.serves(kind.gpu, kind.models) else -1
                for kind in self.kinds
            ]
            self._takes[key] = (
                np.array(takes, float),
                np.array([kind.gpu.whole for kind in self.kinds], float),
            )
        return self._takes[key]


def _times(have: Array, need: Array | float) -> Array:
    """How many times `need` goes into `have`: as good as endlessly, where nothing is needed."""
    return (have + 1e-9) / (need + 1e-24)
