"""Joins many light nodes to a pool from one process, for pools that are too large for real agents.

Each enrols for its own certificate, and is a real Dask worker with a real link over TLS. In place of an
agent, a keeper and a probe, it has a `StandIn`, which starts no process. It sends what a node of 8 cards
would, at the same rate, so the controller has the same work. This prints a line when all are in, and stops
when its input ends.

Usage: python benchmarks/stand_ins.py FOLDER COUNT < INVITATION
"""

from __future__ import annotations

import asyncio
import gc
import itertools
import logging
import os
import random
import resource
import sys
import time
from collections.abc import Callable

from many_nodes import end_of_input
from msgspec import msgpack
from msgspec.structs import replace

import hirsel
from hirsel.client.endpoints import read_membership
from hirsel.config.settings import NodeSettings
from hirsel.daemon.enrolment import enrol
from hirsel.devices.simulated.cards import new_card
from hirsel.home.layout import Home
from hirsel.home.prepare import node_id
from hirsel.model import messages as m
from hirsel.model.gpus.cards import Card, GpuProcess, Survey
from hirsel.model.records import Exit, NodeInfo, Placement
from hirsel.model.revisions import KEEPER_REVISION
from hirsel.model.units import GIB
from hirsel.node.agent import BEAT_EVERY
from hirsel.node.dask_plugin import AgentPlugin
from hirsel.node.launch.protocol import booted_at, clock
from hirsel.transport.dask_servers import MemberSecurity, configure, make_worker
from hirsel.transport.link import Link
from hirsel.trust import tls
from hirsel.trust.invitation import Invitation, parse_invitation

MODEL = "h100-80gb"
_READ_EVERY = NodeSettings().probe_every
_decode = msgpack.Decoder(list[m.Order]).decode


class StandIn:
    """An agent whose ranks run until they are stopped, and use three quarters of their slices.

    Their cards' utilisation, temperature and power, and their own CPU, differ in every reading.
    """

    def __init__(self, info: NodeInfo) -> None:
        self.info, self.joined = info, asyncio.Event()
        self._cards = [replace(new_card(MODEL, "", at, info.id), index=at) for at in range(8)]
        self._dice, self._pids = random.Random(info.name), itertools.count(1000)
        self._ready: dict[int, m.Start] = {}
        self._running: dict[tuple[int, int], tuple[int, Placement]] = {}
        """The pid and the placement of each rank, by ticket and rank."""

    async def serve(self, link: Link) -> None:
        self._link = link
        hello = m.Hello(info=self.info, reading=self._reading(), keeper=self.info.id, tickets=[], reports=[])
        self._report([hello, m.Beat(clock())])
        timers = [
            asyncio.create_task(self._repeat(lambda: m.Beat(clock()), BEAT_EVERY)),
            asyncio.create_task(self._repeat(self._reading, _READ_EVERY)),
        ]
        try:
            while True:
                orders = _decode(await link.receive())
                self._report([news for order in orders for news in self._carry_out(order)])
                self.joined.set()
        finally:
            for timer in timers:
                timer.cancel()

    def _report(self, news: list[m.News]) -> None:
        if news:
            self._link.send(msgpack.encode(m.Bulletin(time.time(), news, booted_at())))

    async def _repeat(self, news: Callable[[], m.News], every: float) -> None:
        await asyncio.sleep(self._dice.random() * every)
        while True:
            self._report([news()])
            await asyncio.sleep(every)

    def _carry_out(self, order: m.Order) -> list[m.News]:
        match order:
            case m.Start(world_size=1):
                return self._start(order)
            case m.Start():
                self._ready[order.tasks[0].ticket] = order
                return [m.Ready(order.tasks[0].ticket, 29500)]
            case m.Go():
                return self._start(self._ready.pop(order.ticket))
            case m.Stop():
                ranks = [key for key in self._running if key[0] == order.ticket]
                for key in ranks:
                    del self._running[key]
                exit = Exit(at=time.time(), code=143, signal=15, halt=order.halt)
                return [m.Ended(ticket, rank, exit) for ticket, rank in ranks]
            case m.Pulse() | m.Stored():
                return []
        raise NotImplementedError(f"a stand-in cannot carry out {order}")

    def _start(self, order: m.Start) -> list[m.News]:
        (task,) = order.tasks
        ranks = {(task.ticket, rank): (next(self._pids), place) for rank, place in order.places.items()}
        self._running |= ranks
        return [m.Started(*key, pid, time.time()) for key, (pid, _) in ranks.items()]

    def _reading(self) -> m.Reading:
        processes: dict[str, list[GpuProcess]] = {card.uuid: [] for card in self._cards}
        for (ticket, rank), (pid, place) in self._running.items():
            for lease in place.leases:
                processes[lease.card_uuid].append(
                    GpuProcess(
                        pid=pid,
                        memory_bytes=lease.memory_bytes * 3 // 4,
                        user="researcher",
                        command="python train.py",
                        ticket=ticket,
                        rank=rank,
                        utilization=self._dice.randrange(10, 25),
                    )
                )
        cards = tuple(self._read(card, processes[card.uuid]) for card in self._cards)
        usage = tuple(m.RankUse(*key, GIB, GIB, self._dice.randrange(900, 1000), 1) for key in self._running)
        return m.Reading(Survey(cards), rank_usage=usage)

    def _read(self, card: Card, processes: list[GpuProcess]) -> Card:
        busy = self._dice.randrange(80, 100) if processes else 0
        return replace(
            card,
            processes=tuple(processes),
            used_bytes=sum(each.memory_bytes for each in processes),
            utilization=busy,
            temperature_celsius=30 + busy // 2 + self._dice.randrange(3),
            power_watts=70 + 5 * busy + self._dice.random(),
        )


async def join(folder: str, name: str, invitation: Invitation) -> None:
    home = Home(f"{folder}/{name}")
    await asyncio.to_thread(enrol, home, invitation, {"name": name})
    info = NodeInfo(
        id=node_id(home),
        name=name,
        millicpus=128_000,
        memory_bytes=1024 * GIB,
        version=hirsel.__version__,
        revision=KEEPER_REVISION,
        address="127.0.0.1",
        controller_address="127.0.0.1",
    )
    context = tls.member_context(tls.DASK, read_membership(home)["authority"], home.node_key)
    plugin = AgentPlugin(agent := StandIn(info))
    await make_worker(f"tls://{invitation.addresses[0]}", plugin, MemberSecurity(context))
    await asyncio.wait_for(agent.joined.wait(), 60)


async def run(folder: str, count: int, invitation: Invitation) -> None:
    configure("stand-ins", folder)
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    dismissed = end_of_input()
    for number in range(count):
        if dismissed.is_set():
            break
        await join(folder, f"s{number}", invitation)
    else:
        gc.freeze()  # a collection over a thousand Dask workers would hold up all their messages
        print("joined", flush=True)
        await dismissed.wait()
    os._exit(0)  # they hold nothing, and Dask would close its workers one by one


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(run(sys.argv[1], int(sys.argv[2]), parse_invitation(sys.stdin.readline())))
