"""Places jobs in the room that the pool has now."""

from __future__ import annotations

from collections.abc import Mapping

from hirsel.model.records import Place
from hirsel.model.spec import Needs
from hirsel.scheduling.ledger import NodeLedger
from hirsel.scheduling.placement import place
from hirsel.scheduling.rooms import Room, is_allowed


class Packer:
    def __init__(self, nodes: Mapping[str, NodeLedger]) -> None:
        self._nodes = nodes

    def members(self) -> list[NodeLedger]:
        return [
            node
            for node in self._nodes.values()
            if not node.record.removed and not node.record.info.bystander
        ]

    def candidates(self, needs: Needs) -> list[NodeLedger]:
        """The nodes that a job may use now."""
        nodes = [node for node in self.members() if is_allowed(node.record.info, needs.on)]
        if needs.needs_dvm and not all(node.record.info.prrte for node in nodes):
            able = [node for node in nodes if node.record.info.prrte]
            lacking = any(node.in_service and not node.record.info.prrte for node in nodes)
            nodes = [] if needs.each_node and lacking else able
        if needs.each_node:
            # A node that is only briefly away must not be left out without a word.
            nodes = [node for node in nodes if node.in_service]
            return [] if any(node.obstacle for node in nodes) else nodes
        return [node for node in nodes if not node.obstacle]

    def place(self, needs: Needs, limited: Mapping[str, Room]) -> list[Place] | None:
        """`limited` stands in for the room of the few nodes on which some is kept for other jobs."""
        return place(needs, [limited.get(node.id) or node.room_now() for node in self.candidates(needs)])
