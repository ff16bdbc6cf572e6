"""This module accepts each agent's link, and turns the agent's messages into events."""

from __future__ import annotations

import asyncio
import logging
import time
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
from distributed import Scheduler, SchedulerPlugin
from distributed.comm import Comm

from hirsel.controller import trees
from hirsel.controller.controller import Controller
from hirsel.controller.listeners import recount
from hirsel.controller.mpi.per_user import Sites
from hirsel.controller.sessions import Session
from hirsel.controller.views.recovery import unknown_ranks
from hirsel.home.background_tasks import BackgroundTasks
from hirsel.model import messages as m
from hirsel.model.errors import Conflict
from hirsel.model.versions import check_protocol
from hirsel.scheduling.state import events
from hirsel.transport.dask_servers import is_in_process
from hirsel.transport.link import OPERATION, Link

logger = logging.getLogger(__name__)
_decode = msgspec.msgpack.Decoder(m.Bulletin).decode

_RECOUNT_TIMEOUT = 60.0
_TICK = 1.0
_PAUSE = 3.0
"""A tick this late means that the controller was not listening, so nodes' silence proves nothing."""


class ControllerPlugin(SchedulerPlugin):
    """The Dask scheduler plugin that serves agents' links, and drops those that fall silent."""

    name = "hirsel-controller"

    def __init__(self, controller: Controller, sites: Sites) -> None:
        self._controller, self._sites = controller, sites
        self._background = BackgroundTasks()
        self.certified: WeakKeyDictionary[Comm, str] = WeakKeyDictionary()
        """This maps each comm from another machine to the node whose certificate opened it."""

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        scheduler.handlers[OPERATION] = self._serve

    async def tick_forever(self) -> None:
        controller = self._controller
        longest_silence = min(15.0, max(controller.settings.requeue_after / 2, 3.0))
        while True:
            before = time.clock_gettime(time.CLOCK_BOOTTIME)
            await asyncio.sleep(_TICK)
            elapsed = time.clock_gettime(time.CLOCK_BOOTTIME) - before
            for session in list(controller.sessions.by_node.values()):
                session.silent_for = 0.0 if elapsed > _PAUSE else session.silent_for + elapsed
                if session.silent_for > longest_silence and not session.local:
                    session.close()
            controller.check_clock()
            controller.apply(events.Ticked(None if elapsed > _PAUSE else elapsed))
            controller.history.sample(controller.pool.state)

    async def _serve(self, comm: Comm, worker: str, protocol: int, version: str, **_: Any) -> None:
        controller = self._controller
        session = Session(Link(comm), is_in_process(comm), controller.clock.now)
        node = controller.own_node if session.local else self.certified[comm]
        try:
            check_protocol("this node", protocol, version)
            bulletin = _decode(await session.link.receive())
            await self._register(node, session, bulletin)
            while controller.sessions.by_node.get(node) is session:
                self._receive(node, session, bulletin)
                bulletin = _decode(await session.link.receive())
        except Conflict as refusal:
            session.send([m.Retire(str(refusal))])
            await session.link.flush()
        except OSError:
            pass
        except Exception:
            logger.exception("dropped the link to node %s", node)
        finally:
            session.close()
            if controller.sessions.by_node.get(node) is session:
                del controller.sessions.by_node[node]
                logger.info("node %s left", controller.pool.state.nodes[node].name)
                controller.apply(events.Left(node, session.silent_for))
        if not session.local:
            await self._scheduler.remove_worker(worker, stimulus_id=OPERATION, expected=True, close=False)

    async def _register(self, node: str, session: Session, bulletin: m.Bulletin) -> None:
        controller, hello = self._controller, bulletin.news[0]
        if not isinstance(hello, m.Hello) or hello.info.id != node or hello.info.local != session.local:
            raise Conflict("this node's certificate was made for another node; join with a new invitation")
        recount.check_continuity(controller, hello)
        recounted = m.Recounted([], [])
        if recount.needs_recount(controller, hello):
            recounted = await self._recount(session, bulletin)
            recount.skip_past(controller, recounted.ordered)
        if earlier := controller.sessions.by_node.pop(node, None):
            earlier.close()
            controller.apply(events.Left(node))
        controller.flush()  # orders meant for the earlier link must not reach this one
        session.heard(bulletin)
        hello.reports = [session.clock.in_our_time(report) for report in hello.reports]
        unknown = recount.unknown_attempts(controller, hello, recounted.ordered)
        history = [session.clock.in_our_time(report) for report in recounted.reports]
        leases = recount.missed_leases(controller, hello, recounted)
        controller.apply(events.Joined(hello, controller.settings.requeue_after, unknown, history, *leases))
        controller.sessions.by_node[node] = session
        if hello.high_water is not None:
            controller.order(node, m.Obey(controller.continuity.generation))
        if ranks := unknown_ranks(controller.view.nodes[node]):
            logger.warning("node %s %s", hello.info.name, ranks)
        self._sites.on_joined(node, hello.daemons)
        if not controller.store_problem:
            logger.info("node %s joined", hello.info.name)

    async def _recount(self, session: Session, first: m.Bulletin) -> m.Recounted:
        """Ask for the node's history. What else it says meanwhile is added to its first bulletin."""
        session.send([m.Recount()])
        while True:
            news = _decode(await asyncio.wait_for(session.link.receive(), _RECOUNT_TIMEOUT)).news
            if news and isinstance(news[0], m.Recounted):
                return news[0]
            first.news += news

    def _receive(self, node: str, session: Session, bulletin: m.Bulletin) -> None:
        controller = self._controller
        session.heard(bulletin)
        reports: list[m.Report | m.Reading] = []
        beat = None
        for news in bulletin.news:
            if isinstance(news, m.CallAnswer):
                if (call := session.calls.get(news.call)) and not call.done():
                    call.set_result(news)
            elif isinstance(news, m.WantSnapshot):
                self._background.start(trees.send_part(controller, node, session, news))
            elif isinstance(news, m.Beat):
                beat = news
            elif isinstance(news, m.DaemonEnded):
                self._sites.on_daemon_ended(node, news)
            elif isinstance(news, m.Reading):
                reports.append(news)
            elif not isinstance(news, m.Hello | m.Recounted):
                reports.append(session.clock.in_our_time(news))
        if reports:
            controller.apply(events.Reported(node, reports))
        if beat:
            controller.order(node, m.Pulse(beat.clock, controller.settings.requeue_after))
