"""This module holds the controller's links to its agents, one for each node."""

from __future__ import annotations

import asyncio
import itertools
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from msgspec import msgpack

from hirsel.controller.telemetry.node_clock import NodeClock
from hirsel.model import messages as m
from hirsel.model.errors import Unavailable

if TYPE_CHECKING:  # between allocations there is a controller, but no Dask
    from hirsel.transport.link import Link


class Session:
    """The controller's end of one agent's link, with its open calls and the offset of the node's clock."""

    def __init__(self, link: Link, local: bool, now: Callable[[], float]) -> None:
        self.link, self.local = link, local
        self.silent_for = 0.0
        self.calls: dict[int, asyncio.Future[Any]] = {}
        self.clock = NodeClock(now, local)

    def heard(self, bulletin: m.Bulletin) -> None:
        self.silent_for = 0.0
        self.clock.hear(bulletin)

    def send(self, orders: list[m.Order]) -> None:
        self.link.send(msgpack.encode(orders))

    def close(self) -> None:
        self.link.close()
        for call in self.calls.values():
            if not call.done():
                call.set_result(None)


class Sessions:
    """The sessions of all connected agents, through which orders and calls are sent."""

    def __init__(self) -> None:
        self.by_node: dict[str, Session] = {}
        self._calls = itertools.count(1 + int.from_bytes(os.urandom(6)))
        """A keeper may still answer an earlier controller's call, whose number must not come again."""

    def send(self, orders: Iterable[tuple[str, m.Order]]) -> None:
        batches: dict[str, list[m.Order]] = {}
        for node, order in orders:
            batches.setdefault(node, []).append(order)
        for node, batch in batches.items():
            if session := self.by_node.get(node):
                session.send(batch)

    async def ask(self, node: str, question: Callable[[int], m.Order]) -> Any:
        """Send the order made for a new call number, and wait for the agent's answer."""
        answer = None
        if session := self.by_node.get(node):
            call = next(self._calls)
            session.calls[call] = asyncio.get_running_loop().create_future()
            try:
                session.send([question(call)])
                answer = await session.calls[call]
            finally:
                del session.calls[call]
        if answer is None:
            raise Unavailable("the node does not answer")
        return answer

    def drop_all(self) -> None:
        while self.by_node:
            self.by_node.popitem()[1].close()
