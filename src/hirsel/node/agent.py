"""The agent carries out the controller's orders on one node, and reports what happens there.

It keeps nothing that matters. If its link to either the controller or the keeper breaks, it drops
both and begins again from the keeper's own account.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import random
import socket
import time
from collections.abc import Awaitable

import msgspec
import psutil
from msgspec.structs import replace

from hirsel.dvm.prrte import find_prrte
from hirsel.home.background_tasks import BackgroundTasks
from hirsel.home.layout import Home
from hirsel.model import messages as m
from hirsel.model.channels import Execute
from hirsel.model.errors import Conflict
from hirsel.model.records import NodeInfo
from hirsel.node.attempt_history import AttemptHistory
from hirsel.node.disk_watch import DiskWatch
from hirsel.node.files.preparation import Prepared
from hirsel.node.files.requests import Files
from hirsel.node.images import runtimes
from hirsel.node.keeper_router import Keepers
from hirsel.node.launch import advisory_leases, protocol
from hirsel.node.launch.containers import add_containers
from hirsel.node.launch.cpu_affinity import prefer_cores
from hirsel.node.launch.environment import rank_setups
from hirsel.node.launch.steps import show_cards
from hirsel.node.process_owners import Owners
from hirsel.node.reconciler.loop import DeviceOrder, DeviceReconciler
from hirsel.node.signalling import send_to_ranks
from hirsel.node.staging import Staging
from hirsel.node.usage.watchdog import Watchdog
from hirsel.transport.link import Link

logger = logging.getLogger(__name__)
_decode = msgspec.msgpack.Decoder(list[m.Order]).decode

BEAT_EVERY = 4.0
"""This is the longest time between beats, well within the silence after which either side drops a link."""
_SILENCE_TIMEOUT = 20.0
"""The agent gives a link up after this many seconds with no message from a remote controller."""


class Agent:
    """The agent relays between the controller and this node's keepers and device reconciler."""

    def __init__(self, home: Home, info: NodeInfo, reconciler: DeviceReconciler, keeper: Keepers) -> None:
        self.info = info
        self.joined = asyncio.Event()
        """This is set once the controller has first accepted the node."""
        self._reconciler, self._keeper = reconciler, keeper
        self._device_orders: list[DeviceOrder] = []
        self._owners = Owners()
        self.watchdog = Watchdog(info, keeper, min(2.0, reconciler.every))
        self._last: m.Reading | None = None
        self._link: Link | None = None
        self._files, self._history = Files(home), AttemptHistory(home)
        self._held: list[m.Ordered] = []
        """This is what the keepers held when the link began."""
        self._disks = DiskWatch(home, self._files)
        self._staging = Staging(
            self._files,
            lambda *staged: keeper.send([self._staged_launch_of(*staged)]),
            self._report_unstarted,
        )
        self._background = BackgroundTasks()
        self._stale = asyncio.Event()
        self._beat_every = 2.0
        self._unanswered = 0.0
        self._leaving = self._prrte = False
        self._runtimes = runtimes.Runtimes()

    async def serve(self, link: Link) -> None:
        """Work until either connection breaks. Raises `Conflict` if the controller turns the node away."""
        tasks: list[asyncio.Task[None]] = []
        try:
            self._device_orders.clear()  # they were meant for the last link
            first, _ = await self._reconciler.round()
            greeting = await self._keeper.open()
            # What the keeper says from here on must follow the hello, so it is held until then.
            held: list[m.News] = []
            tasks.append(asyncio.create_task(self._relay_reports(held)))
            reading = asyncio.create_task(self._reading(first))
            await asyncio.wait([tasks[0], reading], return_when=asyncio.FIRST_COMPLETED)
            if not reading.done():
                reading.cancel()
                return
            hello = m.Hello(
                info=self.info,
                reading=reading.result(),
                keeper=greeting.epoch,
                tickets=greeting.tickets,
                reports=self.watchdog.note(greeting.reports),
                daemons=list(greeting.daemons),
                same_boot=greeting.same_boot,
                high_water=self._history.high_water,
            )
            self._held = greeting.ordered
            self._history.note_reports(greeting.reports)
            self._link, self._unanswered = link, 0
            self._report([hello, *held, m.Beat(protocol.clock())])
            tasks += map(asyncio.create_task, (self._obey(link), self._watch_cards()))
            if not self.info.local:
                tasks.append(asyncio.create_task(self._beat()))
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        except (OSError, EOFError) as error:
            logger.info("a connection broke: %r", error)
        finally:
            self._link = None
            self._staging.drop_all()
            self._keeper.close()
            link.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _report(self, news: list[m.News]) -> None:
        if self._link is not None and news:
            self._link.send(msgspec.msgpack.encode(m.Bulletin(time.time(), news, protocol.booted_at())))

    async def _relay_reports(self, held: list[m.News]) -> None:
        while True:
            received = self.watchdog.note(await self._keeper.receive())
            news: list[m.News] = [each for each in received if not isinstance(each, protocol.Contested)]
            if (
                len(news) < len(received) and self._last is not None
            ):  # or the task would be sent straight back
                await asyncio.sleep(random.random() * 0.05)  # two pools that both gave way must not tie again
                cards = advisory_leases.with_other_pools(self.info.id, self._last.survey.cards)
                survey = replace(self._last.survey, cards=cards)
                news.insert(0, replace(self._last, survey=survey, prepared=()))
            if self._ends_a_listed_rank(news):  # its memory is given out once a reading shows it free
                self._reconciler.hurry()
                self._stale.set()
            self._history.note_reports(news)
            if self._link is None:
                held.extend(news)
            else:
                self._report(news)

    def _ends_a_listed_rank(self, news: list[m.News]) -> bool:
        cards = self._last.survey.cards if self._last else ()
        listed = {process.ticket for card in cards for process in card.processes}
        return any(isinstance(each, m.Ended) and each.ticket in listed for each in news)

    async def _obey(self, link: Link) -> None:
        while True:
            orders = _decode(await link.receive())
            self._unanswered = 0
            if orders and isinstance(orders[0], m.Recount):  # it comes alone, before the node is accepted
                recounted = await asyncio.to_thread(self._history.recount, self._held)
                recounted.leases = self._reconciler.journalled_leases
                self._report([recounted])
                continue
            self._keeper.send([passed for order in orders if (passed := self._carry_out(order))])
            self._history.note_orders(orders)
            self.joined.set()

    def _carry_out(self, order: m.Order) -> protocol.ToKeeper | None:
        """Do the agent's part of an order, and return the keeper's."""
        match order:
            case m.Start():
                if not (order.command and (order.command.snapshot or order.command.clean_env)):
                    return self._launch_of(order)
                if prepared := self._staging.take(order):
                    return self._staged_launch_of(order, prepared)
            case m.Stop() | m.Recall() | m.Retime():
                self._staging.obey(order)
                return order
            case m.SnapshotPart():
                self._staging.receive(order)
            case m.AskTree():
                self._background.start(self._answer(self._staging.serve(order)))
            case m.Go():
                return replace(order, interface=_interface_with(order.own_address))
            case m.AskChannel(request=Execute() as request):
                assert self._last is not None
                cards = {card.uuid: card for card in self._last.survey.cards}
                show_cards(request.processes, cards, self._reconciler.probe.vendors)
                if order.go:
                    order.go.interface = _interface_with(order.go.own_address)
                return order
            case m.Pulse():
                self._beat_every = min(BEAT_EVERY, order.freeze_after / 5)
                return None if self.info.local else order
            case m.ReadLogs() | m.ReleaseLogs() | m.AskShards() | m.ListFolders():
                self._background.start(self._answer(self._files.run(order)))
            case m.Forget() | m.DeleteCheckpoints():
                self._background.start(self._answer(self._delete(order)))
            case m.Signal():
                self._background.start(self._answer(send_to_ranks(order, self._keeper)))
            case m.ClearFault():
                self._reconciler.probe.clear(order.card_uuid)
                self._stale.set()
            case m.Prepare() | m.Lend() | m.Look():
                self._device_orders.append(order)
                self._stale.set()
            case m.Obey():
                self._history.obey(order.generation)
            case m.Recount():
                pass
            case m.Retire():
                raise Conflict(order.reason)
            case _:
                return order
        return None

    def _launch_of(self, order: m.Start) -> protocol.Launch:
        assert self._last is not None and order.command is not None
        cards = {card.uuid: card for card in self._last.survey.cards}
        setups = rank_setups(order, self.info.name, cards, os.environb, self._reconciler.probe.vendors)
        self.watchdog.set_limits(order, setups)
        if order.command.container:
            add_containers(order, setups, self._runtimes.programs)
        if order.mpi:
            prefer_cores(order, setups, cards, self.info.millicpus)
        sizes = advisory_leases.sizes_of(cards, order.places.values())
        start = replace(order, command=replace(order.command, env={}))
        return protocol.Launch(start, setups, sizes, max_log=self.info.max_log)

    def _staged_launch_of(self, order: m.Start, prepared: Prepared) -> protocol.Launch:
        if prepared.warning:
            self._report([m.Warned(task.ticket, prepared.warning, "snapshot") for task in order.tasks])
        launch = self._launch_of(replace(order, command=prepared.command))
        return replace(launch, tree=prepared.tree, origin=prepared.origin)

    def _report_unstarted(self, news: list[m.News]) -> None:
        self._history.note_reports(news)
        self._report(news)

    async def _answer(self, work: Awaitable[m.News | None]) -> None:
        """Send the answer only on the link that asked, since call numbers mean nothing on another."""
        link = self._link
        if (answer := await work) and link is self._link:
            self._report([answer])

    async def _delete(self, order: m.Forget | m.DeleteCheckpoints) -> m.News | None:
        answer = await self._files.run(order)
        if self._disks.short:
            self._disks.forget_sizes()
            self._stale.set()
        return answer

    async def _beat(self) -> None:
        # No clock is read, so that a pause of this process is not taken for the controller's.
        while self._unanswered < _SILENCE_TIMEOUT:
            await asyncio.sleep(pause := self._beat_every if self.joined.is_set() else 0.2)
            self._unanswered += pause
            self._report([m.Beat(protocol.clock())])
        logger.warning("no word from the controller for %d s", _SILENCE_TIMEOUT)

    async def _watch_cards(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            timer = loop.call_later(self._reconciler.every, self._stale.set)
            await self._stale.wait()
            timer.cancel()
            self._stale.clear()
            device_orders, self._device_orders = self._device_orders, []
            reading, looked = await self._reconciler.round(device_orders)
            self._report([await self._reading(reading)])
            self._report([*looked])  # apart, so that whoever waits for them finds the reading taken in

    async def _reading(self, reading: m.Reading) -> m.Reading:
        survey = reading.survey
        if pids := [process.pid for card in survey.cards for process in card.processes]:
            survey = self._owners.fill_in(survey, (await self._keeper.identify(pids))[0])
        cards = advisory_leases.with_other_pools(self.info.id, survey.cards)
        self._runtimes.refresh(cards)
        findings = *survey.findings, *self._keeper.findings, *self._runtimes.findings
        survey = replace(survey, cards=cards, findings=findings)
        await self._disks.refresh()
        self._last = replace(
            reading,
            survey=survey,
            disk_problem=self._disks.problem,
            short_disks=self._disks.short,
            leaving=self._leaving,
            prrte=self._has_prrte(),
            container_runtime=next(iter(self._runtimes.programs), None),
            older_keepers=self._keeper.older,
            rank_usage=self.watchdog.usage,
        )
        return self._last

    def _has_prrte(self) -> bool:
        self._prrte = self._prrte or find_prrte() is not None
        return self._prrte

    async def running_jobs(self) -> list[int] | None:
        """Return the ids of the running jobs, or `None` while there is no link, and so no keeper to ask."""
        if self._link is not None:
            with contextlib.suppress(TimeoutError):
                return (await asyncio.wait_for(self._keeper.identify([]), 4))[1]
        return None

    def take_leave(self) -> None:
        """Tell the controller to send nothing more."""
        self._leaving = True
        if self._last is not None:
            self._report([replace(self._last, leaving=True)])


def _interface_with(address: str) -> str | None:
    for interface, entries in psutil.net_if_addrs().items():
        of_ip = (entry for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6))
        if any(entry.address.partition("%")[0] == address for entry in of_ip):
            return interface
    return None
