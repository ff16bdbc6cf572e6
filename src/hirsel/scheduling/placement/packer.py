"""This module places jobs in the pool's free capacity.

A lone rank goes where it strands the least GPU for the jobs to come. Gangs, and slices that are made on
demand, are left to `fit`.
"""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.records import Placement
from hirsel.scheduling.placement.fit import place, without_gpu
from hirsel.scheduling.placement.node_classes import NodeClasses
from hirsel.scheduling.placement.node_shapes import CardShape, card_shape, has_shape, shape_of
from hirsel.scheduling.placement.score_cache import Rankings
from hirsel.scheduling.placement.workload_mix import WorkloadMix
from hirsel.scheduling.resources.capacity import Capacity
from hirsel.scheduling.resources.feasibility import candidates, is_member, is_open, members
from hirsel.scheduling.resources.ledger import NodeLedger

_MAX_RECENT_FITS = 32
_NODES_CHANGE = 0.05
"""All scores are worked out anew once the number of nodes with cards has changed by more than this part."""


class Packer:
    """The packer chooses where jobs go. It owns the workload mix, the node classes and their rankings."""

    def __init__(self, nodes: Mapping[str, NodeLedger]) -> None:
        self._nodes = nodes
        self._mix = WorkloadMix()
        self._node_classes = NodeClasses(nodes)
        self._rankings: Rankings | None = None
        self._ranked_nodes = 0
        self._recent_fits: list[NodeLedger] = []
        """These nodes could hold recent jobs, and so are likely to hold the next."""

    def learn(self, needs: ResourceRequest, tasks: int) -> None:
        self._mix.learn(needs, tasks)

    def admits_ever(self, needs: ResourceRequest) -> bool:
        """Return true only if the job would fit in the empty pool. False says nothing."""
        if not _is_lone(needs) or needs.on or needs.exclude:
            return False

        def holds(node: NodeLedger) -> bool:
            return is_member(node) and node.total().ranks_that_fit(needs) > 0

        if any(map(holds, self._recent_fits)):
            return True
        if found := next(filter(holds, self._nodes.values()), None):
            self._recent_fits = [found, *self._recent_fits[: _MAX_RECENT_FITS - 1]]
        return found is not None

    def place(self, needs: ResourceRequest, limited: Mapping[str, Capacity]) -> list[Placement] | None:
        """Place a job. `limited` replaces the free capacity of the few nodes that have a backfill hold."""
        if self._is_worth_ranking(needs):
            places = self._place_lone(needs, limited)
            if places is None and needs.gpu and needs.gpu_optional:
                return self._place_lone(without_gpu(needs), limited)
            return places
        return place(needs, [limited.get(node.id) or node.free() for node in self._worth_trying(needs)])

    def _worth_trying(self, needs: ResourceRequest) -> list[NodeLedger]:
        """Return the job's candidates. For whole cards, leave out the nodes that have none free."""
        if needs.gpu is None or not needs.gpu.whole or needs.gpu_optional or needs.each_node:
            return candidates(self._nodes, needs)
        (classes := self._node_classes).update()
        nodes = (classes.nodes[at] for at in sorted(classes.with_whole_cards | classes.with_slices))
        return [node for node in nodes if is_open(node, needs)]

    def _is_worth_ranking(self, needs: ResourceRequest) -> bool:
        gpu = needs.gpu
        if gpu is None and len(self._nodes) == 1:
            return False
        if not _is_lone(needs) or (gpu and (not has_shape(gpu) or (needs.share_cards and gpu.cards > 1))):
            return False
        self._node_classes.update()
        return bool(self._node_classes.with_cards)

    def _place_lone(self, needs: ResourceRequest, limited: Mapping[str, Capacity]) -> list[Placement] | None:
        nodes, rankings = self._node_classes.nodes, self._current_rankings()
        capacities = [
            capacity
            for id, capacity in limited.items()
            if capacity.ranks_that_fit(needs) and is_open(self._nodes[id], needs)
        ]
        found = []
        if best := rankings.best(needs, lambda at: nodes[at].id not in limited and is_open(nodes[at], needs)):
            found.append((best[0], nodes[best[1]].free()))
        if shapes := {shape_of(capacity): capacity for capacity in reversed(capacities)}:
            found += [(score, shapes[shape]) for shape, score in rankings.scores(needs, shapes).items()]
        chosen = min(found, key=lambda each: each[0], default=None)
        if needs.gpu and needs.gpu.memory_bytes is not None and self._node_classes.with_slices:
            # A MIG instance can meet a size too, and is given where it is the tighter fit.
            others = (nodes[at] for at in sorted(self._node_classes.with_slices))
            sliced = [limited.get(node.id) or node.free() for node in others if is_open(node, needs)]
            places = place(replace(needs, gpu_optional=False), [*sliced, chosen[1]] if chosen else sliced)
            if places and any(lease.kind == "mig" for lease in places[0].leases):
                return places
        return _take(needs, chosen[1], chosen[0].cards) if chosen else None

    def _current_rankings(self) -> Rankings:
        kinds, node_classes = self._mix.kinds(), self._node_classes
        change = abs(len(node_classes.with_cards) - self._ranked_nodes)
        same_nodes = change <= self._ranked_nodes * _NODES_CHANGE
        if self._rankings is None or self._rankings.scorer.kinds is not kinds or not same_nodes:
            from hirsel.scheduling.placement import fragmentation  # a pool with no GPU needs no NumPy

            sizes = [card.memory_bytes for node in members(self._nodes) for card in node.record.cards]
            usual = sum(sizes) // max(1, len(sizes))
            scorer = fragmentation.FragmentationScorer(kinds, usual, len(self._nodes))
            self._rankings = Rankings(node_classes, scorer)
            self._ranked_nodes = len(node_classes.with_cards)
        return self._rankings


def _is_lone(needs: ResourceRequest) -> bool:
    return needs.widest == 1 and not needs.each_node and needs.nodes in (None, 1)


def _take(needs: ResourceRequest, capacity: Capacity, cards: tuple[CardShape, ...]) -> list[Placement]:
    """Place one rank. If it has several cards, `Capacity` chooses them, as it knows their NVLinks."""
    if needs.gpu is None or len(cards) > 1:
        return capacity.places(needs, 1)
    card = next(card for card in capacity.cards if not card.instance and card_shape(card) == cards[0])
    lease = card.lease(needs.gpu)
    return [Placement(capacity.info.id, needs.millicpus, needs.memory_bytes, (lease,), needs.gpu.offering)]
