"""This module takes the agent's orders, and decides when each task that it holds may start."""

from __future__ import annotations

import contextlib
import math
import os
import socket
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from hirsel.home.layout import Home
from hirsel.model import messages as m
from hirsel.model.records import Exit, StopRequest
from hirsel.model.revisions import KEEPER_REVISION
from hirsel.model.text import printable
from hirsel.node.keeper import nccl
from hirsel.node.keeper.batch import stop_line
from hirsel.node.keeper.channels.table import Channels
from hirsel.node.keeper.commits import CommitReading, Commits
from hirsel.node.keeper.containers.driver import ContainerDriver
from hirsel.node.keeper.containers.images import Images
from hirsel.node.keeper.driver import Driver
from hirsel.node.keeper.fence import Fence
from hirsel.node.keeper.journal import Began, Journal
from hirsel.node.keeper.mpi.detection import MpiDetector
from hirsel.node.keeper.mpi.init_watch import check_init_waits
from hirsel.node.keeper.mpi.worlds import Unwired, Worlds
from hirsel.node.keeper.output.outputs import Outputs
from hirsel.node.keeper.output.rank_output import RankOutput
from hirsel.node.keeper.poller import Poller
from hirsel.node.keeper.programs import CannotStart, arguments
from hirsel.node.keeper.progress import ProgressWatch, read_final_progress
from hirsel.node.keeper.rank import Rank
from hirsel.node.keeper.rendezvous import RendezvousWatch
from hirsel.node.keeper.results import ResultsWatch, final_results, results_so_far
from hirsel.node.keeper.roster import roster
from hirsel.node.keeper.savers import Savers
from hirsel.node.keeper.spawn import NoRoomForLogs, Spawner, free_port
from hirsel.node.keeper.supervisor import Supervisor
from hirsel.node.keeper.terminal import Terminal
from hirsel.node.launch import advisory_leases, protocol
from hirsel.node.launch.environment import add_default
from hirsel.node.launch.protocol import Launch, booted_at, clock

PREFILL_EXPIRY = 0.25
"""A prefilled task is given back if it has not started by then, so it delays nothing for longer."""
REPORT_DELAY = 0.02
"""While short tasks are queued, their reports are gathered for this long."""
START_DELAY = 0.005
"""This delay makes one message of a very short task's start and end, and of several prefilled tasks'."""
_SHUT_DOWN = "its node was shut down"


@dataclass(slots=True)
class Waiting:
    """This is a task that the keeper has accepted and not yet started."""

    launch: Launch
    task: m.TaskOrder
    expires_at: float = math.inf
    released: bool = True
    has_image: bool = True
    """It needs no image, or the node has it."""
    outputs: dict[int, RankOutput] = field(default_factory=dict)
    """This holds the output of each rank that is to start next, by its number."""
    commit: CommitReading = field(default_factory=CommitReading)

    def close_outputs(self) -> None:
        while self.outputs:
            self.outputs.popitem()[1].finish()


class Keeper:
    """The keeper queues tasks on their allocations, starts them in turn, and reports what becomes of them.

    It does not wait or talk to the agent itself: `Server` hands it orders, calls `step`, and empties
    `outbox`.
    """

    def __init__(self, home: Home, journal: Journal, driver: Driver, mark_base: int) -> None:
        self.epoch = os.urandom(4).hex()
        self._containers = driver = ContainerDriver(driver, home, mark_base)
        self.supervisor = Supervisor(driver, Savers(home.savers_lock))
        self.outbox: list[protocol.FromKeeper] = []
        self.report_by = math.inf
        self.leaving = False
        self.dismissed = False
        """The keeper is to exit as soon as it is idle, unless another agent comes first."""
        self.poller = Poller()
        self.outputs = Outputs(home, self.poller, self._report)
        self._commits = Commits(self.outputs.threads)
        self._images = Images(home, self.poller, self._report)
        self._worlds = Worlds(self.supervisor, self.poller, mark_base, self._report)
        self.daemons = self._worlds.daemons
        self._channels = Channels(self.supervisor, driver, self._worlds, self.poller, self._report)
        self._mpi_detector = MpiDetector(self._worlds, driver)
        self._rendezvous = RendezvousWatch(driver)
        self._progress, self._results = ProgressWatch(self.supervisor), ResultsWatch()
        self._journal, self._driver, self._spawner = journal, driver, Spawner(home, driver, mark_base)
        self._queues: dict[int, deque[Waiting]] = {}
        """This holds the tasks that have not started, by allocation."""
        self._ports: dict[int, int] = {}
        """This holds the rendezvous port of each allocation."""
        self._advisory_leases: dict[int, list[socket.socket]] = {}
        """This holds each allocation's advisory leases."""
        self._fence = Fence(driver)

    @property
    def idle(self) -> bool:
        return not (self.supervisor.running or self.outputs.ending or self._queues or self.daemons.running)

    def greeting(self) -> protocol.Greeting:
        """Return the keeper's whole state for a new agent, which makes every report not yet sent needless."""
        self.outbox, self.report_by, self.dismissed = [], math.inf, False
        reports: list[m.Report] = [began.started for began in self._journal.began.values()]
        reports += [m.Warned(r.key[0], r.warning) for r in self.supervisor.running if r.warning is not None]
        reports += [m.Progressed(r.key[0], r.progress) for r in self.supervisor.running if r.progress]
        reports += results_so_far(self.supervisor.running)
        reports += self._journal.ended.values()
        reports += [self._ready(one) for one in self._waiting() if one.has_image and not one.released]
        self._images.report_again()
        self._channels.forget_calls()
        tickets, daemons = sorted(self._tickets()), tuple(self.daemons.running)
        starts = [rank.start for rank in self.supervisor.running] + [x.launch.start for x in self._waiting()]
        greeting = protocol.Greeting(
            protocol.VERSION, self.epoch, tickets, reports, daemons, KEEPER_REVISION, self._journal.same_boot
        )
        greeting.ordered = [m.Ordered.of(start) for start in {id(start): start for start in starts}.values()]
        return greeting

    def rewrite_journal(self) -> None:
        self._journal.rewrite()

    def _waiting(self) -> Iterator[Waiting]:
        return chain.from_iterable(self._queues.values())

    def _unreported(self) -> Iterator[Rank]:
        """Yield each rank that runs, or has ended and waits for its output to be written."""
        return chain(self.supervisor.running, self.outputs.ending)

    def _tickets(self) -> set[int]:
        return {one.task.ticket for one in self._waiting()} | {rank.key[0] for rank in self._unreported()}

    def _ready(self, waiting: Waiting) -> m.Ready:
        ticket = waiting.task.ticket
        return m.Ready(ticket, self._ports[waiting.launch.start.grant], self._worlds.pmi_port(ticket))

    def next_deadline(self) -> float:
        expiries = [queue[0].expires_at for queue in self._queues.values()]
        expiries += [queue[0].commit.over_at for queue in self._queues.values() if queue[0].commit.pending]
        parts = (
            self.supervisor,
            self._worlds,
            self._mpi_detector,
            self._rendezvous,
            self._progress,
            self._results,
            self._fence,
            self._containers,
            self._channels,
            self.outputs,
        )
        return min(*expiries, *(part.next_deadline() for part in parts))

    def obey(self, order: protocol.ToKeeper) -> None:
        match order:
            case Launch():
                self._accept(order)
            case m.Stored():
                self._journal.forget(order.exits)
            case m.Go():
                self._release(order)
            case m.Pin():
                self._images.pin(order)
            case m.Stop() if ranks := self.supervisor.of_ticket(order.ticket):
                self.supervisor.stop(ranks, order.halt)
                self.outputs.give_up(order.ticket, order.halt)
            case m.Stop():
                self.outputs.give_up(order.ticket, order.halt)
                for waiting in self._withdraw(lambda one: one.task.ticket == order.ticket):
                    self._never_started(waiting, order.halt)
            case m.Recall():
                for one in self._withdraw(lambda w: w.launch.start.job == order.job and w.launch.start.ahead):
                    self._report(m.Returned(one.task.ticket))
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
        self.outputs.give_up(None, StopRequest("fault", _SHUT_DOWN, keeper_lost=True))
        for rank in self.supervisor.running:
            halt = StopRequest("fault", _SHUT_DOWN, rank.grace, keeper_lost=True)
            # One that has only just exited may have had the same signal.
            if rank.status is None or rank.settles_at:
                rank.halt = rank.halt or halt
            self.supervisor.stop([rank], halt)

    def step(self) -> None:
        self._commits.step()
        fenced = self._fence.reached
        if fenced:
            self.supervisor.freeze()
        if fenced and self.leaving:  # a frozen rank can make no use of its grace time
            frozen = [rank for rank in self.supervisor.running if rank.frozen_at is not None]
            self.supervisor.stop(frozen, StopRequest("fault", _SHUT_DOWN))
        self._containers.step(self.supervisor.running)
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
        busy = {rank.start.grant for rank in chain(self.supervisor.running, self.outputs.holding())}
        # Tasks that were given back at once would come straight back, for as long as the ranks take to stop.
        gone = self.leaving and not busy and not self.daemons.running
        for grant, queue in list(self._queues.items()):
            while queue and (queue[0].expires_at <= clock() or gone):
                self._never_started(queue.popleft(), StopRequest("fault", _SHUT_DOWN))
            while (
                self._has_image(queue)
                and queue[0].released
                and grant not in busy
                and not (fenced or self.leaving)
            ):
                try:
                    if not self._open_outputs(queue[0]) or queue[0].commit.pending:
                        break
                    if not self._worlds.wire(queue[0].task.ticket, queue[0].launch):
                        break
                except Unwired as error:
                    self._never_started(queue.popleft(), StopRequest("fault", str(error)))
                    continue
                except Exception as error:
                    waiting = queue.popleft()
                    self._end_unstarted(waiting, list(waiting.launch.start.places), _failure(error))
                    continue
                if self._start(queue.popleft()):
                    busy.add(grant)
            if not queue:
                del self._queues[grant]
        for grant in [grant for grant in self._ports if grant not in busy and grant not in self._queues]:
            del self._ports[grant]
            for lease in self._advisory_leases.pop(grant, ()):
                lease.close()
        self._images.step(one.launch.start for one in self._waiting())
        self._worlds.step(self._tickets() if self._worlds.by_ticket else ())
        for warning in self._mpi_detector.step(self.supervisor.running):
            self._report(warning)
        for warning in check_init_waits(self._worlds, self.supervisor):
            self._report(warning)
        for warning in self._rendezvous.step(self.supervisor.running):
            self._report(warning)
        for progress in self._progress.step():
            self._report(progress)
        for measured in self._results.step(self.supervisor.running):
            self._report(measured)
        if self.leaving and not self.supervisor.running:
            self.daemons.stop_all()

    def _report(self, message: protocol.FromKeeper, grant: int | None = None, delay: float = 0.0) -> None:
        """Report at once, unless enough tasks are queued on the allocation that nobody is kept waiting."""
        backlog = grant is not None and len(self._queues.get(grant, ())) > 3
        self.outbox.append(message)
        self.report_by = min(self.report_by, clock() + (REPORT_DELAY if backlog else delay))

    def _accept(self, launch: Launch) -> None:
        start = launch.start
        assert start.command is not None
        known = {one.task.ticket for one in self._queues.get(start.grant, ())}
        expires_at = clock() + PREFILL_EXPIRY if start.ahead else math.inf
        for task in start.tasks:
            key = task.ticket, next(iter(start.places))
            if task.ticket in known or key in self._journal.began or key in self._journal.ended:
                continue
            waiting = Waiting(launch, task, expires_at, released=start.world_size == 1)
            if waiting.released:
                waiting.commit = self._commits.read(start.command)
            waiting.has_image = start.command.container is None
            try:
                if start.grant not in self._ports:
                    self._ports[start.grant] = free_port(self._ports.values())
                if launch.sizes and not self._take_advisory_leases(launch):
                    self._report(protocol.Contested())
                    self._never_started(waiting, StopRequest("fault", "another pool took its card"))
                    continue
                if not waiting.released:
                    self._driver.find(arguments(start, task)[0], start.command, launch.setups[key[1]].env)
                    if start.mpi:
                        self._worlds.open(start, task.ticket)
            except Exception as error:
                self._end_unstarted(waiting, list(start.places), _failure(error))
                continue
            self._queues.setdefault(start.grant, deque()).append(waiting)
            if waiting.has_image and not waiting.released:
                self._report(self._ready(waiting))
        for setup in launch.setups.values() if start.command.batch is None else ():
            setup.env[b"MASTER_PORT"] = b"%d" % self._ports.get(start.grant, 0)

    def _has_image(self, queue: deque[Waiting]) -> bool:
        """Say whether the queue's first task has its image. Those whose image cannot be had are ended."""
        while queue and not (waiting := queue[0]).has_image:
            try:
                if not self._images.is_ready(
                    waiting.launch, waiting.task.ticket, self._containers.images_in_use()
                ):
                    return False
            except Exception as error:
                self._end_unstarted(queue.popleft(), list(waiting.launch.start.places), _failure(error))
                continue
            waiting.has_image = True
            if waiting.released:  # the branch may have changed during the pull
                assert waiting.launch.start.command is not None
                waiting.commit = self._commits.read(waiting.launch.start.command)
            else:
                self._report(self._ready(waiting))
        return bool(queue)

    def _take_advisory_leases(self, launch: Launch) -> bool:
        grant = launch.start.grant
        if grant not in self._advisory_leases:
            leases = (lease for place in launch.start.places.values() for lease in place.leases)
            node = next(iter(launch.start.places.values())).node
            if (posted := advisory_leases.post(node, leases, launch.sizes)) is None:
                return False
            self._advisory_leases[grant] = posted
        return True

    def _release(self, go: m.Go) -> None:
        self._worlds.release(go)
        for queue in self._queues.values():
            if queue and queue[0].task.ticket == go.ticket:
                queue[0].released, start = True, queue[0].launch.start
                assert start.command is not None
                queue[0].commit = self._commits.read(start.command)
                for setup in queue[0].launch.setups.values():
                    if start.command.batch is None:
                        setup.env[b"MASTER_ADDR"] = go.master_address.encode()
                        setup.env[b"MASTER_PORT"] = b"%d" % go.master_port
                    if go.interface:  # left to itself, gloo goes by the host name, often 127.0.1.1
                        add_default(setup.env, b"GLOO_SOCKET_IFNAME", go.interface.encode())
                    if go.interface and start.node_count > 1:
                        assert start.command is not None
                        if not nccl.is_configured(b"NCCL_SOCKET_IFNAME", setup.env, start.command.cwd):
                            add_default(setup.env, b"NCCL_SOCKET_IFNAME", b"=" + go.interface.encode())

    def _withdraw(self, chosen: Callable[[Waiting], bool]) -> list[Waiting]:
        taken: list[Waiting] = []
        for grant, queue in list(self._queues.items()):
            taken += filter(chosen, queue)
            self._queues[grant] = deque(one for one in queue if not chosen(one))
            if not self._queues[grant]:
                del self._queues[grant]
        for waiting in taken:
            waiting.close_outputs()
        return taken

    def _retime(self, order: m.Retime) -> None:
        for start in (one.launch.start for one in self._waiting() if one.task.ticket == order.ticket):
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

    def _open_outputs(self, waiting: Waiting) -> bool:
        """Have the files of the task's `--output` and `--error` opened, and say whether that is over."""
        launch, start = waiting.launch, waiting.launch.start
        if not waiting.outputs:
            assert start.command is not None
            numbers = list(start.places) if start.hosts is None else [0]
            names = start.command.batch or start.command
            if names.output or names.error:  # or a missing folder of the job's would be made
                self._driver.find(
                    arguments(start, waiting.task)[0], start.command, launch.setups[numbers[0]].env
                )
            first: list[Callable[[], None]] = []
            if start.hosts is not None:
                first.append(partial(self._spawner.write_hostfile, start, waiting.task))
            if (batch := start.command.batch) and batch.script and numbers == [0]:
                first.append(partial(self._spawner.write_script, start, waiting.task, batch.script))
            for number in numbers:
                waiting.outputs[number] = self.outputs.open(launch, waiting.task, number, first)
        return all(output.opened for output in waiting.outputs.values())

    def _start(self, waiting: Waiting) -> bool:
        """Start the task's ranks on this node, and say whether any runs."""
        start, ticket = waiting.launch.start, waiting.task.ticket
        numbers = list(waiting.outputs)
        for at, number in enumerate(numbers):
            output = waiting.outputs[number]
            try:
                rank = self._spawner.spawn(
                    waiting.launch, waiting.task, number, output, self.supervisor.running
                )
            except NoRoomForLogs as error:
                waiting.close_outputs()
                if start.world_size == 1:
                    self._report(m.Returned(ticket, disk_problem=str(error)))
                else:
                    halt = StopRequest("fault", f"a node had no room for logs ({error})")
                    self._end_unstarted(waiting, numbers[at:], Exit(at=time.time(), halt=halt))
                return at > 0
            except Exception as error:
                self._end_unstarted(waiting, numbers[at:], _failure(error))
                return at > 0
            self._fence.guard(rank)
            self.supervisor.add(rank)
            del waiting.outputs[number]
            if start.ahead:
                self.outputs.watch_soon(output)
            pid, birth, _, cgroup, _ = rank.leader
            started = m.Started(ticket, number, pid, time.time(), output.chosen_logs)
            started.tagged = bool(start.command and start.command.tag)
            started.booted_at, started.commit = booted_at(), waiting.commit.commit
            started.port = rank.port.number if rank.port else None
            self._journal.add(Began(started, birth, cgroup.path if cgroup else None))
            self._report(started, start.grant, START_DELAY)
            if number == 0 and start.world_size > 1 and not (start.command and start.command.batch):
                self._rendezvous.watch(rank, self._ports[start.grant])
                for warning in self._mpi_detector.watch(rank, arguments(start, waiting.task)):
                    self._report(warning)
        return True

    def _never_started(self, waiting: Waiting, halt: StopRequest) -> None:
        waiting.close_outputs()
        if waiting.launch.start.world_size == 1:
            self._report(m.Returned(waiting.task.ticket))
        else:
            self._end_unstarted(waiting, list(waiting.launch.start.places), Exit(at=time.time(), halt=halt))

    def _end_unstarted(self, waiting: Waiting, numbers: list[int], exit: Exit) -> None:
        waiting.close_outputs()
        for number in numbers:
            ended = m.Ended(waiting.task.ticket, number, exit)
            self._journal.add(ended)
            self._report(ended)

    def _ended(self, rank: Rank) -> None:
        self._fence.release(rank)
        if rank.port:
            rank.port.release()
        if rank.stdin:
            rank.stdin.close()
            if answer := rank.stdin.flow():
                self._report(answer)
        self._worlds.rank_ended(rank)
        self._rendezvous.rank_ended(rank)
        read_final_progress(rank)
        if line := stop_line(rank):
            rank.output.add_line(line)
        self.outputs.finish(rank, followed=rank.start.grant in self._queues)

    def _report_end(self, rank: Rank) -> None:
        ended = m.Ended(*rank.key, rank.exit(), booted_at=booted_at(), results=final_results(rank))
        # A short task costs less to run again after a power cut than to wait for the disk each time.
        self._journal.add(ended, durable=clock() - rank.began > 10)
        self._report(ended, rank.start.grant, START_DELAY if rank.start.ahead else 0.0)


def _failure(error: Exception) -> Exit:
    """Turn whatever keeps one rank from starting into that job's exit. A defect is also logged in full."""
    if isinstance(error, CannotStart):
        return Exit(at=time.time(), code=error.code, problem=str(error))
    if not isinstance(error, OSError):
        with contextlib.suppress(OSError):
            traceback.print_exception(error)
    problem = str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
    return Exit(at=time.time(), code=125, problem=printable(problem))
