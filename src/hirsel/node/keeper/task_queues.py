"""This module holds the tasks that a keeper has accepted, and starts each when its turn has come."""

from __future__ import annotations

import contextlib
import math
import socket
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Protocol

from hirsel.model import messages as m
from hirsel.model.records import Exit, StopRequest
from hirsel.model.text import printable
from hirsel.node.keeper import nccl
from hirsel.node.keeper.commits import CommitReading, Commits
from hirsel.node.keeper.containers.driver import ContainerDriver
from hirsel.node.keeper.containers.images import Images
from hirsel.node.keeper.fence import Fence
from hirsel.node.keeper.journal import Began, Journal
from hirsel.node.keeper.mpi.worlds import Unwired, Worlds
from hirsel.node.keeper.output.outputs import Outputs
from hirsel.node.keeper.output.rank_output import RankOutput
from hirsel.node.keeper.programs import CannotStart, arguments
from hirsel.node.keeper.spawn import NoRoomForLogs, Spawner, free_port
from hirsel.node.keeper.supervisor import Supervisor
from hirsel.node.keeper.watches import Watches
from hirsel.node.launch import advisory_leases, protocol
from hirsel.node.launch.environment import add_default
from hirsel.node.launch.protocol import Launch, booted_at, clock

PREFILL_EXPIRY = 0.25
"""A prefilled task is given back if it has not started by then, so it delays nothing for longer."""
START_DELAY = 0.005
"""This delay makes one message of a very short task's start and end, and of several prefilled tasks'."""
SHUT_DOWN = "its node was shut down"


class _Report(Protocol):
    def __call__(self, message: protocol.FromKeeper, grant: int | None = None, delay: float = 0.0) -> None:
        """Send the agent a message about this allocation, which may wait for this long."""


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


class TaskQueues:
    """Each allocation has a queue, whose first task starts once the one before it has ended.

    It also waits for its image, for the other nodes of its gang, for its files and for its folder's commit.
    """

    def __init__(
        self,
        *,
        spawner: Spawner,
        driver: ContainerDriver,
        images: Images,
        worlds: Worlds,
        outputs: Outputs,
        supervisor: Supervisor,
        fence: Fence,
        watches: Watches,
        journal: Journal,
        report: _Report,
    ) -> None:
        self.by_grant: dict[int, deque[Waiting]] = {}
        """This holds the tasks that have not started, by allocation."""
        self._spawner, self._driver, self._images, self._worlds = spawner, driver, images, worlds
        self._outputs, self._supervisor, self._fence, self._watches = outputs, supervisor, fence, watches
        self._journal, self._report, self._commits = journal, report, Commits(outputs.threads)
        self._ports: dict[int, int] = {}
        """This holds the rendezvous port of each allocation."""
        self._advisory_leases: dict[int, list[socket.socket]] = {}
        """This holds each allocation's advisory leases."""

    def waiting(self) -> Iterator[Waiting]:
        return chain.from_iterable(self.by_grant.values())

    def ready_reports(self) -> list[m.Ready]:
        """Return a report for each task that waits only for the other nodes of its gang."""
        return [self._ready(one) for one in self.waiting() if one.has_image and not one.released]

    def next_deadline(self) -> float:
        expiries = [queue[0].expires_at for queue in self.by_grant.values()]
        expiries += [queue[0].commit.over_at for queue in self.by_grant.values() if queue[0].commit.pending]
        return min(expiries, default=math.inf)

    def step(self, fenced: bool, leaving: bool) -> None:
        """Start what may start, give back what has waited too long, and free allocations that are unused."""
        self._commits.step()
        busy = {rank.start.grant for rank in chain(self._supervisor.running, self._outputs.holding())}
        # Tasks that were given back at once would come straight back, for as long as the ranks take to stop.
        gone = leaving and not busy and not self._worlds.daemons.running
        for grant, queue in list(self.by_grant.items()):
            while queue and (queue[0].expires_at <= clock() or gone):
                self._never_started(queue.popleft(), StopRequest("fault", SHUT_DOWN))
            while (
                self._has_image(queue) and queue[0].released and grant not in busy and not (fenced or leaving)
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
                del self.by_grant[grant]
        for grant in [grant for grant in self._ports if grant not in busy and grant not in self.by_grant]:
            del self._ports[grant]
            for lease in self._advisory_leases.pop(grant, ()):
                lease.close()
        self._images.step(one.launch.start for one in self.waiting())

    def _ready(self, waiting: Waiting) -> m.Ready:
        ticket = waiting.task.ticket
        return m.Ready(ticket, self._ports[waiting.launch.start.grant], self._worlds.pmi_port(ticket))

    def accept(self, launch: Launch) -> None:
        start = launch.start
        assert start.command is not None
        known = {one.task.ticket for one in self.by_grant.get(start.grant, ())}
        expires_at = clock() + PREFILL_EXPIRY if start.ahead else math.inf
        for task in start.tasks:
            key = task.ticket, next(iter(start.places))
            if task.ticket in known or key in self._journal.began or key in self._journal.ended:
                continue
            waiting = Waiting(launch, task, expires_at, released=start.world_size == 1)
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
            self.by_grant.setdefault(start.grant, deque()).append(waiting)
            self._advance(waiting)
        for setup in launch.setups.values() if start.command.batch is None else ():
            setup.env[b"MASTER_PORT"] = b"%d" % self._ports.get(start.grant, 0)

    def _advance(self, waiting: Waiting) -> None:
        """Once a task has its image, tell its gang. Read its commit last, as a branch may move meanwhile."""
        if not waiting.has_image:
            return
        if waiting.released:
            assert waiting.launch.start.command is not None
            waiting.commit = self._commits.read(waiting.launch.start.command)
        else:
            self._report(self._ready(waiting))

    def _has_image(self, queue: deque[Waiting]) -> bool:
        """Say whether the queue's first task has its image. Those whose image cannot be had are ended."""
        while queue and not (waiting := queue[0]).has_image:
            try:
                if not self._images.is_ready(
                    waiting.launch, waiting.task.ticket, self._driver.images_in_use()
                ):
                    return False
            except Exception as error:
                self._end_unstarted(queue.popleft(), list(waiting.launch.start.places), _failure(error))
                continue
            waiting.has_image = True
            self._advance(waiting)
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

    def release(self, go: m.Go) -> None:
        """Let a task start, now that every node of its gang is ready."""
        self._worlds.release(go)
        for queue in self.by_grant.values():
            if queue and queue[0].task.ticket == go.ticket:
                queue[0].released = True
                self._advance(queue[0])
                _add_gang_variables(queue[0].launch, go)

    def cancel(self, ticket: int, halt: StopRequest) -> None:
        for waiting in self._withdraw(lambda one: one.task.ticket == ticket):
            self._never_started(waiting, halt)

    def recall(self, job: int) -> None:
        """Give back the job's prefilled tasks."""
        for waiting in self._withdraw(lambda one: one.launch.start.job == job and one.launch.start.ahead):
            self._report(m.Returned(waiting.task.ticket))

    def _withdraw(self, chosen: Callable[[Waiting], bool]) -> list[Waiting]:
        taken: list[Waiting] = []
        for grant, queue in list(self.by_grant.items()):
            taken += filter(chosen, queue)
            self.by_grant[grant] = deque(one for one in queue if not chosen(one))
            if not self.by_grant[grant]:
                del self.by_grant[grant]
        for waiting in taken:
            waiting.close_outputs()
        return taken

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
                waiting.outputs[number] = self._outputs.open(launch, waiting.task, number, first)
        return all(output.opened for output in waiting.outputs.values())

    def _start(self, waiting: Waiting) -> bool:
        """Start the task's ranks on this node, and say whether any runs."""
        start, ticket = waiting.launch.start, waiting.task.ticket
        numbers = list(waiting.outputs)
        for at, number in enumerate(numbers):
            output = waiting.outputs[number]
            try:
                rank = self._spawner.spawn(
                    waiting.launch, waiting.task, number, output, self._supervisor.running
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
            self._supervisor.add(rank)
            del waiting.outputs[number]
            if start.ahead:
                self._outputs.watch_soon(output)
            pid, birth, _, cgroup, _ = rank.leader
            started = m.Started(ticket, number, pid, time.time(), output.chosen_logs)
            started.tagged = bool(start.command and start.command.tag)
            started.booted_at, started.commit = booted_at(), waiting.commit.commit
            started.port = rank.port.number if rank.port else None
            self._journal.add(Began(started, birth, cgroup.path if cgroup else None))
            self._report(started, start.grant, START_DELAY)
            if number == 0 and start.world_size > 1 and not (start.command and start.command.batch):
                self._watches.gang_started(rank, self._ports[start.grant], arguments(start, waiting.task))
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


def _add_gang_variables(launch: Launch, go: m.Go) -> None:
    """Tell the ranks where they meet, and over which interface."""
    command = launch.start.command
    assert command is not None
    for setup in launch.setups.values():
        if command.batch is None:
            setup.env[b"MASTER_ADDR"] = go.master_address.encode()
            setup.env[b"MASTER_PORT"] = b"%d" % go.master_port
        if not go.interface:
            continue
        # Left to itself, gloo goes by the host name, often 127.0.1.1.
        add_default(setup.env, b"GLOO_SOCKET_IFNAME", go.interface.encode())
        if launch.start.node_count > 1 and not nccl.is_configured(
            b"NCCL_SOCKET_IFNAME", setup.env, command.cwd
        ):
            add_default(setup.env, b"NCCL_SOCKET_IFNAME", b"=" + go.interface.encode())


def _failure(error: Exception) -> Exit:
    """Turn whatever keeps one rank from starting into that job's exit. A defect is also logged in full."""
    if isinstance(error, CannotStart):
        return Exit(at=time.time(), code=error.code, problem=str(error))
    if not isinstance(error, OSError):
        with contextlib.suppress(OSError):
            traceback.print_exception(error)
    problem = str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
    return Exit(at=time.time(), code=125, problem=printable(problem))
