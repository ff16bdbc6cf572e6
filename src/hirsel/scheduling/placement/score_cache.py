"""This module ranks, for each request of a lone rank, the groups of nodes that it fits on.

A group's score holds until the mix changes, so each placement scores only the groups that are new.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.scheduling.placement.node_classes import Group, NodeClasses
from hirsel.scheduling.placement.node_shapes import CardShape, NodeShape

if TYPE_CHECKING:
    from hirsel.scheduling.placement.fragmentation import FragmentationScorer

_MAX_RANKINGS = 2048


class Score(NamedTuple):
    """A score rates one rank on one shape of node, and the lower is better."""

    loss: int
    has_cards: bool
    cards: tuple[CardShape, ...]
    """The rank should take these cards."""
    millicpus: int


@dataclass(slots=True)
class _Ranking:
    heap: list[tuple[Score, int, Group]] = field(default_factory=list)
    serial: int = 0
    """The ranking has seen every group up to this serial number."""


class Rankings:
    """This cache keeps a heap of scored node groups for each recent request, under one scorer."""

    def __init__(self, node_classes: NodeClasses, scorer: FragmentationScorer) -> None:
        self._node_classes, self.scorer = node_classes, scorer
        self._ranking = lru_cache(_MAX_RANKINGS)(lambda needs: _Ranking())

    def best(self, needs: ResourceRequest, is_open: Callable[[int], bool]) -> tuple[Score, int] | None:
        """Return the best score among the open nodes, and that node's index in `NodeClasses.nodes`."""
        heap, closed, found = self._up_to_date(needs).heap, [], None
        while heap and not found:
            score, _, group = heap[0]
            if (at := next(filter(is_open, group.members), None)) is not None:
                found = score, at
            elif group.members:
                closed.append(heapq.heappop(heap))
            else:
                heapq.heappop(heap)
        for entry in closed:
            heapq.heappush(heap, entry)
        return found

    def scores(self, needs: ResourceRequest, shapes: Iterable[NodeShape]) -> dict[NodeShape, Score]:
        """Score the shapes that the rank fits on."""
        serving: dict[CardShape, bool] = {}
        options = [(shape, sets) for shape in shapes if (sets := _sets_of_cards(needs, shape, serving))]
        return self.scorer.choose(needs, options) if options else {}

    def _up_to_date(self, needs: ResourceRequest) -> _Ranking:
        node_classes, ranking = self._node_classes, self._ranking(needs)
        if ranking.serial == node_classes.last_serial:
            return ranking
        if len(ranking.heap) > 2 * len(node_classes.groups):
            ranking.heap = sorted(entry for entry in ranking.heap if entry[2].members)
        shapes = (group.shape for group in node_classes.groups_since(ranking.serial))
        for shape, score in self.scores(needs, shapes).items():
            group = node_classes.groups[shape]
            heapq.heappush(ranking.heap, (score, group.serial, group))
        ranking.serial = node_classes.last_serial
        return ranking


def _sets_of_cards(
    needs: ResourceRequest, shape: NodeShape, serving: dict[CardShape, bool]
) -> Sequence[tuple[CardShape, ...]]:
    """Return the sets of cards that a rank could take. Of several cards, each vendor offers its tightest."""
    if needs.millicpus > shape.millicpus or needs.memory_bytes > shape.memory_bytes:
        return ()
    if (gpu := needs.gpu) is None:
        return [()]
    cards = []
    for card in shape.cards:
        if (serves := serving.get(card)) is None:
            serves = serving[card] = card.serves(gpu, needs.models, needs.memory_bytes)
        if serves:
            cards.append(card)
    if gpu.cards == 1:
        return [(card,) for card in dict.fromkeys(cards)]
    vendors = dict.fromkeys(card.vendor for card in cards)
    sets = (tuple(card for card in cards if card.vendor == vendor) for vendor in vendors)
    return [each[: gpu.cards] for each in sets if len(each) >= gpu.cards]
