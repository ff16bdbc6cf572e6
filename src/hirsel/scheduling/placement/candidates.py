"""A pass lists the nodes that a job may use once, however many of its jobs may use the same."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.scheduling.placement.node_shapes import has_slices
from hirsel.scheduling.resources.capacity import Capacity
from hirsel.scheduling.resources.feasibility import candidates, node_conditions
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.resources.memo import memoized


class Candidates:
    """The nodes that a job may use now, with what a pass asks of them for one job after another."""

    def __init__(self, nodes: list[NodeLedger]) -> None:
        self.nodes = nodes

    @cached_property
    def ids(self) -> frozenset[str]:
        return frozenset(node.id for node in self.nodes)

    @cached_property
    def one_of_each_make(self) -> list[NodeLedger]:
        """One node for each set of cards that there is. Empty nodes of one make serve the same requests."""
        return list({_make_of(node.total(), None): node for node in self.nodes}.values())


class CandidateCache:
    """The candidates for each set of conditions on nodes. It is right until a node or its state changes."""

    def __init__(self, ledgers: Mapping[str, NodeLedger]) -> None:
        self._ledgers = ledgers
        self._found: dict[object, Candidates] = {}

    def of(self, needs: ResourceRequest) -> Candidates:
        if (key := node_conditions(needs)) not in self._found:
            self._found[key] = Candidates(candidates(self._ledgers, needs))
        return self._found[key]


@memoized
def _make_of(total: Capacity, _: None) -> object:
    if has_slices(total):
        return total.info.id
    return frozenset((each.card.model, each.memory_bytes) for each in total.cards)
