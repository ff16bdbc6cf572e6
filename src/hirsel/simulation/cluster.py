"""This module joins a trace's nodes to the real scheduler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hirsel.model.errors import BadRequest
from hirsel.model.gpus.cards import Card, Survey
from hirsel.model.messages import Hello, Reading, Start
from hirsel.model.records import Node, NodeInfo
from hirsel.scheduling.core import SchedulerCore
from hirsel.scheduling.state import events
from hirsel.simulation.trace import TraceJob, TraceNode

CARD_BYTES = 16 * 10**9
"""Traces give shares in thousandths, so every card has one size, which they divide exactly."""


class Placement(NamedTuple):
    job: TraceJob
    node: str | None = None
    """The node is `None` if the job was dropped."""
    cards: tuple[int, ...] = ()


def count_cards(nodes: Sequence[TraceNode]) -> int:
    if not (cards := sum(node.cards for node in nodes)):
        raise BadRequest("none of the nodes has a GPU, so there is nothing to allocate")
    return cards


class Cluster:
    """A cluster is a `SchedulerCore` with a trace's nodes, and with no store and no agents."""

    def __init__(self, nodes: Sequence[TraceNode]) -> None:
        records = [_record(node) for node in nodes]
        self._indices = {card.uuid: card.index for record in records for card in record.cards}
        self.pool = SchedulerCore(records)
        for record in records:
            reading = Reading(Survey(record.cards))
            hello = Hello(info=record.info, reading=reading, keeper="simulated", tickets=[], reports=[])
            self.tell(events.Joined(hello), 0.0)

    def tell(self, event: events.Event, now: float) -> list[Start]:
        orders = self.pool.handle(event, now)
        self.pool.take_changes()
        return [order for _, order in orders if isinstance(order, Start)]

    def placement(self, job: TraceJob, start: Start) -> Placement:
        place = start.places[0]
        return Placement(job, place.node, tuple(self._indices[lease.card_uuid] for lease in place.leases))


def _record(node: TraceNode) -> Node:
    cards = tuple(
        Card(
            uuid=f"GPU-{node.name}/{index}",
            index=index,
            model=node.model,
            memory_bytes=CARD_BYTES,
            total_bytes=CARD_BYTES,
            simulated=True,
        )
        for index in range(node.cards)
    )
    info = NodeInfo(id=node.name, name=node.name, millicpus=node.millicpus, memory_bytes=node.memory_bytes)
    return Node(info=info, cards=cards)
