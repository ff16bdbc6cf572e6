"""This module takes the agent's orders, runs the keeper's parts in turn, and gathers their reports."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from itertools import chain

from hirsel.home.layout import Home
from hirsel.model import messages as m
from hirsel.model.records import StopRequest
from hirsel.model.revisions import KEEPER_REVISION
from hirsel.node.keeper.batch import stop_line
from hirsel.node.keeper.channels.table import Channels
from hirsel.node.keeper.containers.driver import ContainerDriver
from hirsel.node.keeper.containers.images import Images
from hirsel.node.keeper.driver import Driver
from hirsel.node.keeper.fence import Fence
from hirsel.node.keeper.journal import Journal
from hirsel.node.keeper.mpi.worlds import Worlds
from hirsel.node.keeper.output.outputs import Outputs
from hirsel.node.keeper.poller import Poller
from hirsel.node.keeper.rank import Rank
from hirsel.node.keeper.results import final_results
from hirsel.node.keeper.roster import roster
from hirsel.node.keeper.savers import Savers
from hirsel.node.keeper.spawn import Spawner
from hirsel.node.keeper.supervisor import Supervisor
from hirsel.node.keeper.task_queues import SHUT_DOWN, START_DELAY, TaskQueues
from hirsel.node.keeper.terminal import Terminal
from hirsel.node.keeper.watches import Watches
from hirsel.node.launch import protocol
from hirsel.node.launch.protocol import Launch, booted_at, clock

REPORT_DELAY = 0.02
"""While short tasks are queued, their reports are gathered for this long."""


class Keeper:
    """The keeper hands each order to the part that carries it out, and reports what becomes of each rank.

    It does not wait or talk to the agent itself: `Server` hands it orders, calls `step`, and empties
    `outbox`.
    """

    def __init__(self, home: Home, journal: Journal, driver: Driver, mark_base: int) -> None:
        self.epoch = os.urandom(4).hex()
        self._driver = driver = ContainerDriver(driver, home, mark_base)
        self.supervisor = Supervisor(driver, Savers(home.savers_lock))
        self.outbox: list[protocol.FromKeeper] = []
        self.report_by = math.inf
        self.leaving = False
        self.dismissed = False
        """The keeper is to exit as soon as it is idle, unless another agent comes first."""
        self.poller = Poller()
        self.outputs = Outputs(home, self.poller, self._report)
        self._images = Images(home, self.poller, self._report)
        self._worlds = Worlds(self.supervisor, self.poller, mark_base, self._report)
        self.daemons = self._worlds.daemons
        self._channels = Channels(self.supervisor, driver, self._worlds, self.poller, self._report)
        self._watches = Watches(self.supervisor, driver, self._worlds, self._report)
        self._journal, self._fence = journal, Fence(driver)
        self._queues = TaskQueues(
            spawner=Spawner(home, driver, mark_base),
            driver=driver,
            images=self._images,
            worlds=self._worlds,
            outputs=self.outputs,
            supervisor=self.supervisor,
            fence=self._fence,
            watches=self._watches,
            journal=journal,
            report=self._report,
        )

    @property
    def idle(self) -> bool:
        return not (
            self.supervisor.running or self.outputs.ending or self._queues.by_grant or self.daemons.running
        )

    def greeting(self) -> protocol.Greeting:
        """Return the keeper's whole state for a new agent, which makes every report not yet sent needless."""
        self.outbox, self.report_by, self.dismissed = [], math.inf, False
        reports: list[m.Report] = [began.started for began in self._journal.began.values()]
        reports += self._watches.so_far()
        reports += self._journal.ended.values()
        reports += self._queues.ready_reports()
        self._images.report_again()
        self._channels.forget_calls()
        tickets, daemons = sorted(self._tickets()), tuple(self.daemons.running)
        starts = [rank.start for rank in self.supervisor.running]
        starts += [one.launch.start for one in self._queues.waiting()]
        greeting = protocol.Greeting(
            protocol.VERSION, self.epoch, tickets, reports, daemons, KEEPER_REVISION, self._journal.same_boot
        )
        greeting.ordered = [m.Ordered.of(start) for start in {id(start): start for start in starts}.values()]
        return greeting

    def rewrite_journal(self) -> None:
        self._journal.rewrite()

    def _unreported(self) -> Iterator[Rank]:
        """Yield each rank that runs, or has ended and waits for its output to be written."""
        return chain(self.supervisor.running, self.outputs.ending)

    def _tickets(self) -> set[int]:
        queued = {one.task.ticket for one in self._queues.waiting()}
        return queued | {rank.key[0] for rank in self._unreported()}

    def next_deadline(self) -> float:
        return min(
            self._queues.next_deadline(),
            self.supervisor.next_deadline(),
            self._worlds.next_deadline(),
            self._watches.next_deadline(),
            self._fence.next_deadline(),
            self._driver.next_deadline(),
            self._channels.next_deadline(),
            self.outputs.next_deadline(),
        )

    def obey(self, order: protocol.ToKeeper) -> None:
        match order:
            case Launch():
                self._queues.accept(order)
            case m.Stored():
                self._journal.forget(order.exits)
            case m.Go():
                self._queues.release(order)
            case m.Pin():
                self._images.pin(order)
            case m.Stop() if ranks := self.supervisor.of_ticket(order.ticket):
                self.supervisor.stop(ranks, order.halt)
                self.outputs.give_up(order.ticket, order.halt)
            case m.Stop():
                self.outputs.give_up(order.ticket, order.halt)
                self._queues.cancel(order.ticket, order.halt)
            case m.Recall():
                self._queues.recall(order.job)
            case m.Retime():
                self._retime(order)
            case m.Pulse():
                self._fence.move(order.clock + order.freeze_after, self.supervisor.running)
            case m.Feed():
                self._feed(order)
            case m.AskChannel():
                self._channels.obey(order)
            case protocol.Identify():
                running = self.supervisor.running
                jobs = sorted({rank.start.job for rank in self._unreported()})
                owners = self._driver.identify(order.pids, running)
                idle = self.idle and not (self._journal.ended or self.outputs.writing or self._channels.open)
                tickets, described = tuple(self._tickets()), roster(running) if order.roster else ()
                self._report(protocol.Identified(order.call, owners, jobs, tickets, idle, described))
            case protocol.Quit():
                self.dismissed = True
            case _:
                self.daemons.obey(order)

    def shut_down(self) -> None:
        """Stop every rank because the machine is going down, in a way that has them requeued."""
        self.leaving = True
        self.outputs.give_up(None, StopRequest("fault", SHUT_DOWN, keeper_lost=True))
        for rank in self.supervisor.running:
            halt = StopRequest("fault", SHUT_DOWN, rank.grace, keeper_lost=True)
            # One that has only just exited may have had the same signal.
            if rank.status is None or rank.settles_at:
                rank.halt = rank.halt or halt
            self.supervisor.stop([rank], halt)

    def step(self) -> None:
        fenced = self._fence.reached
        if fenced:
            self.supervisor.freeze()
        if fenced and self.leaving:  # a frozen rank can make no use of its grace time
            frozen = [rank for rank in self.supervisor.running if rank.frozen_at is not None]
            self.supervisor.stop(frozen, StopRequest("fault", SHUT_DOWN))
        self._driver.step(self.supervisor.running)
        ended = self.supervisor.step()
        if not fenced:
            self.supervisor.thaw()
        for rank in ended:
            self._ended(rank)
        self._channels.step(ended)
        for rank in self.outputs.step():
            self._report_end(rank)
        for rank in self.supervisor.running:
            if rank.stdin and (answer := rank.stdin.flow()):
                self._report(answer)
        self._queues.step(fenced, self.leaving)
        self._worlds.step(self._tickets() if self._worlds.by_ticket else ())
        self._watches.step()
        if self.leaving and not self.supervisor.running:
            self.daemons.stop_all()

    def _report(self, message: protocol.FromKeeper, grant: int | None = None, delay: float = 0.0) -> None:
        """Report at once, unless enough tasks are queued on the allocation that nobody is kept waiting."""
        backlog = grant is not None and len(self._queues.by_grant.get(grant, ())) > 3
        self.outbox.append(message)
        self.report_by = min(self.report_by, clock() + (REPORT_DELAY if backlog else delay))

    def _retime(self, order: m.Retime) -> None:
        for start in (one.launch.start for one in self._queues.waiting() if one.task.ticket == order.ticket):
            start.time_limit, start.grace = order.time_limit, order.grace
        for rank in self.supervisor.of_ticket(order.ticket):
            rank.retime(order.time_limit, order.grace, clock())

    def _feed(self, feed: m.Feed) -> None:
        stdin = next((rank.stdin for rank in self.supervisor.of_ticket(feed.ticket) if rank.stdin), None)
        if stdin is None:
            self._report(m.Fed(feed.call, None))
        elif feed.size:
            if isinstance(stdin, Terminal):
                stdin.resize(feed.size)
            self._report(m.Fed(feed.call, 0))
        else:
            stdin.pending = feed
            if answer := stdin.flow():
                self._report(answer)

    def _ended(self, rank: Rank) -> None:
        self._fence.release(rank)
        if rank.port:
            rank.port.release()
        if rank.stdin:
            rank.stdin.close()
            if answer := rank.stdin.flow():
                self._report(answer)
        self._worlds.rank_ended(rank)
        self._watches.rank_ended(rank)
        if rank.halt and (line := stop_line(rank)):
            rank.output.add_line(line)
        self.outputs.finish(rank, followed=rank.start.grant in self._queues.by_grant)

    def _report_end(self, rank: Rank) -> None:
        ended = m.Ended(*rank.key, rank.exit(), booted_at=booted_at(), results=final_results(rank))
        # A short task costs less to run again after a power cut than to wait for the disk each time.
        self._journal.add(ended, durable=clock() - rank.began > 10)
        self._report(ended, rank.start.grant, START_DELAY if rank.start.ahead else 0.0)
