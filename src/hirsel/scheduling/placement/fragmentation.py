"""This module scores a node's free GPU for the jobs to come, and how much of that a placement destroys.

A score is in bytes of GPU memory, and has three parts:

- what each kind of job could reach: the free memory of the cards that it fits on, if it fits the node;
- how much of that the node's CPUs and RAM could feed, if only that kind came;
- how much of all the free memory they could feed, if the kinds came mixed.

The first alone is the measure of Weng et al., "Beware of Fragmentation". It sees that a card is stranded
only when the last CPU goes, and the other two see that coming.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from hirsel.model.jobs.spec import GpuRequest, ResourceRequest
from hirsel.scheduling.placement.node_shapes import CardShape, NodeShape
from hirsel.scheduling.placement.score_cache import Score
from hirsel.scheduling.placement.workload_mix import Kind

_FED_ALONE_WEIGHT, _FED_MIXED_WEIGHT = 0.25, 0.5
"""The weights of the second and third parts, where the first has 1."""
_FREE_BYTE_PENALTY = 0.001
"""Added to a loss for each free byte, so that among near equals the fuller node is filled."""

Array = NDArray[np.float64]
Cards = tuple[CardShape, ...]
Options = Sequence[tuple[NodeShape, Sequence[Cards]]]


class FragmentationScorer:
    """The scorer rates node shapes for one workload mix, and is replaced when the mix changes.

    A tally has a column for each kind, and four rows that add up over cards: the bytes within its reach,
    the cards that it fits on, the bytes that it would take of those, and all free bytes.
    """

    def __init__(self, kinds: Mapping[Kind, float], card_bytes: int, nodes: int) -> None:
        """`card_bytes` is the size of the pool's usual card, and the number of `nodes` sizes the caches."""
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
        self._whole = np.array([kind.gpu.whole for kind in kinds])
        cache = lru_cache(2 * nodes + 2048)
        self._node, self._change = cache(self._score_node), cache(self._tally_change)
        self._tally, self._takes = cache(self._tally_card), cache(self._bytes_taken)

    def choose(self, needs: ResourceRequest, options: Options) -> dict[NodeShape, Score]:
        """Choose, for each shape, the set of cards on which one rank loses the least score."""
        nodes = [self._node(shape) for shape, _ in options]
        tallies, changes, millicpus, memory_bytes = [], [], [], []
        for (shape, sets), (tally, _, _) in zip(options, nodes, strict=True):
            tallies += [tally] * len(sets)
            changes += [self._change(cards, needs.gpu) for cards in sets]
            millicpus += [shape.millicpus - needs.millicpus] * len(sets)
            memory_bytes += [shape.memory_bytes - needs.memory_bytes] * len(sets)
        left = self._score(np.array(tallies) + np.array(changes), millicpus, memory_bytes)
        scores, at = {}, 0
        for (shape, sets), (_, before, free_bytes) in zip(options, nodes, strict=True):
            own, at = left[at : at + len(sets)], at + len(sets)
            loss = round(before - (most := max(own)) + _FREE_BYTE_PENALTY * free_bytes)
            scores[shape] = Score(loss, shape.has_cards, sets[own.index(most)], shape.millicpus)
        return scores

    def _score_node(self, shape: NodeShape) -> tuple[Array, float, int]:
        """Return a node's tally, its score and its free bytes."""
        tally = sum(map(self._tally, shape.cards), self._nothing)
        return tally, self._score(tally[None], [shape.millicpus], [shape.memory_bytes])[0], int(tally[3, 0])

    def _score(self, tallies: Array, millicpus: list[int], memory_bytes: list[int]) -> list[float]:
        reach, cards, taken, free = tallies.transpose(1, 0, 2)
        cpus, memory = np.array(millicpus, float), np.array(memory_bytes, float)
        ranks = np.minimum(
            _times(cpus[:, None], self._millicpus), _times(memory[:, None], self._memory_bytes)
        )
        reach = reach * ((ranks >= 1) & (cards >= self._cards))
        alone = np.minimum(reach, ranks * self._cards * taken / np.maximum(cards, 1))
        mixed = np.minimum(_times(cpus, self._millicpus_a_byte), _times(memory, self._memory_a_byte))
        score = ((reach + _FED_ALONE_WEIGHT * alone) * self._weights).sum(axis=1)
        rounded: list[float] = np.rint(score + _FED_MIXED_WEIGHT * np.minimum(free[:, 0], mixed)).tolist()
        return rounded

    def _tally_change(self, cards: Cards, gpu: GpuRequest | None) -> Array:
        return sum((self._tally(card.after(gpu)) - self._tally(card) for card in cards if gpu), self._nothing)

    def _tally_card(self, card: CardShape) -> Array:
        """Tally all kinds at once. This estimate of fit only ranks nodes, and `CardShape.serves` decides."""
        takes, free = self._takes(card.model, card.memory_bytes), max(0, card.free_bytes)
        fits = (takes >= 0) & np.where(self._whole, card.whole, takes <= free + card.slack_bytes)
        return np.array([fits * float(free), fits, fits * takes, self._nothing[0] + free])

    def _bytes_taken(self, model: str, size: int) -> Array:
        """Return what each kind takes of a card of this model and size, or -1 if it may not use it."""
        empty = CardShape(True, size, size, 0, model)
        takes = [
            each.gpu.bytes_on(size) if empty.serves(each.gpu, each.models) else -1 for each in self.kinds
        ]
        return np.array(takes, float)


def _times(have: Array, need: Array | float) -> Array:
    """Return how many times `need` goes into `have`, which is all but endless if nothing is needed."""
    return (have + 1e-9) / (need + 1e-24)
