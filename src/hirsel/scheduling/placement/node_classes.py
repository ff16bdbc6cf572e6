"""This module groups the pool's nodes into equivalence classes by what is free on them."""

from __future__ import annotations

from bisect import insort
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from hirsel.scheduling.placement.node_shapes import NodeShape, has_slices, shape_of
from hirsel.scheduling.resources.ledger import NodeLedger


@dataclass(slots=True, eq=False)
class Group:
    """A group is the nodes of one shape, up or not. Once it is empty it is never used again."""

    shape: NodeShape
    serial: int
    members: list[int] = field(default_factory=list)
    """These are indices into `NodeClasses.nodes`, in order."""


class NodeClasses:
    """This index keeps nodes grouped by shape. It watches the ledgers, and regroups those that changed."""

    def __init__(self, ledgers: Mapping[str, NodeLedger]) -> None:
        """Nodes may be added to `ledgers`, but never taken out."""
        self._ledgers = ledgers
        self.nodes: list[NodeLedger] = []
        self.groups: dict[NodeShape, Group] = {}
        """The oldest group comes first."""
        self.last_serial = 0
        self.with_cards: set[int] = set()
        self.with_whole_cards: set[int] = set()
        """These nodes have a card that is free to be given out whole."""
        self.with_slices: set[int] = set()
        self._group_of: dict[int, Group] = {}
        self._changed: set[int] = set()

    def update(self) -> None:
        if len(self._ledgers) > len(self.nodes):
            for node in islice(self._ledgers.values(), len(self.nodes), None):
                node.watchers.append(partial(self._changed.add, len(self.nodes)))
                self._changed.add(len(self.nodes))
                self.nodes.append(node)
        for at in sorted(self._changed):
            self._regroup(at)
        self._changed.clear()

    def groups_since(self, serial: int) -> Iterator[Group]:
        for group in reversed(self.groups.values()):
            if group.serial <= serial:
                return
            yield group

    def _regroup(self, at: int) -> None:
        capacity = self.nodes[at].free()
        shape = shape_of(capacity)
        (self.with_cards.add if shape.has_cards else self.with_cards.discard)(at)
        whole = any(card.whole for card in shape.cards)
        (self.with_whole_cards.add if whole else self.with_whole_cards.discard)(at)
        (self.with_slices.add if has_slices(capacity) else self.with_slices.discard)(at)
        if old := self._group_of.get(at):
            if old.shape == shape:
                return
            old.members.remove(at)
            if not old.members:
                del self.groups[old.shape]
        if shape not in self.groups:
            self.last_serial += 1
            self.groups[shape] = Group(shape, self.last_serial)
        group = self._group_of[at] = self.groups[shape]
        insort(group.members, at)
