"""This module holds a keeper's channels, and carries out the requests about them."""

from __future__ import annotations

import math
import os
import signal
from collections.abc import Callable, Iterable

from hirsel.model import channels as c
from hirsel.model.messages import AskChannel, ChannelTold, Go
from hirsel.node.keeper.channels.channel import Channel
from hirsel.node.keeper.channels.connection import Connection
from hirsel.node.keeper.channels.execution import ExecChannel
from hirsel.node.keeper.driver import Driver
from hirsel.node.keeper.joining import StillStarting
from hirsel.node.keeper.mpi.step_world import StepWorld
from hirsel.node.keeper.mpi.worlds import Unwired, Worlds
from hirsel.node.keeper.poller import Poller
from hirsel.node.keeper.rank import Rank
from hirsel.node.keeper.server_ports import NoServer
from hirsel.node.keeper.supervisor import Supervisor
from hirsel.node.keeper.tripwires import Tripwires
from hirsel.node.launch.protocol import clock

MOST_CHANNELS = 1024
"""One rank may have this many open."""
_KEPT_FOR = 600.0
"""What a channel holds can be read for this long after its rank has ended, or after it was last read.

A client also has this long to come back once the node has a new link.
"""
_START_SKEW = 2.0
"""The ranks of a gang start, and so reach their time limit, within this many seconds."""
_Key = tuple[int, int, str]


class Channels:
    """This table holds each open channel, by its ticket, its rank and its name."""

    def __init__(
        self,
        supervisor: Supervisor,
        driver: Driver,
        worlds: Worlds,
        poller: Poller,
        report: Callable[[ChannelTold], None],
    ) -> None:
        self.open: dict[_Key, Channel] = {}
        self._supervisor, self._driver, self._poller, self._report = supervisor, driver, poller, report
        self._worlds = worlds
        self._closing: list[Channel] = []
        self._expiries: dict[_Key, float] = {}
        self._tripwires: dict[Rank, Tripwires] = {}
        """These guard the process groups that commands have left running in a rank."""

    def obey(self, order: AskChannel) -> None:
        key, request = (order.ticket, order.rank, order.name), order.request
        channel, answer = self.open.get(key), c.Answer()
        match request:
            case c.Execute() | c.Connect():
                answer = answer if channel else self._open(key, request, order.go)
                if isinstance(opened := self.open.get(key), ExecChannel):
                    answer.pmi_port = opened.pmi_port
            case c.Close():
                self._close(key)
            case _ if channel is None:
                answer.refusal = "its node no longer has the channel, as when the job's keeper has died"
            case c.Read():
                if self._expiries.pop(key, None) and channel.rank not in self._supervisor.running:
                    self._expiries[key] = clock() + _KEPT_FOR
                channel.read(order.call, request.cursor)
                return
            case c.Write():
                channel.write(order.call, request)
                return
            case c.Resize():
                channel.resize(request.size)
            case c.SendSignal():
                had_it = request.passed_on and request.number == signal.SIGTERM and _is_stopping(channel.rank)
                if not had_it and channel.rank.frozen_at is None:
                    answer.signalled = channel.signal(request.number)
                    if request.passed_on and request.number == signal.SIGTERM:
                        channel.give_grace()
        self._answer(order.call, answer)

    def forget_calls(self) -> None:
        """Answer no call of an earlier link, and close each channel whose client does not come back.

        A new controller knows of steps, which it ends itself, but of no other channel until it is read.
        """
        for key, channel in self.open.items():
            channel.reading = channel.writing = None
            if not (isinstance(channel, ExecChannel) and channel.is_step):
                self._expiries[key] = clock() + _KEPT_FOR

    def next_deadline(self) -> float:
        if not (self.open or self._closing or self._expiries):
            return math.inf
        channels = (*self.open.values(), *self._closing)
        return min((*(each.next_deadline() for each in channels), *self._expiries.values()))

    def step(self, ended: Iterable[Rank]) -> None:
        if not (self.open or self._closing or self._tripwires):
            return
        for rank in ended:
            self._expiries |= {key: clock() + _KEPT_FOR for key in self.open if key[:2] == rank.key}
            if guarded := self._tripwires.pop(rank, None):
                guarded.trip()
        for key in [key for key, at in self._expiries.items() if at <= clock()]:
            self._close(key)
        for channel in (*self.open.values(), *self._closing):
            channel.step(self._answer)
        for channel in [each for each in self._closing if each.finished]:
            self._closing.remove(channel)
            if isinstance(channel, ExecChannel):
                self._keep_guarding(channel)

    def _answer(self, call: int, answer: c.Answer) -> None:
        self._report(ChannelTold(call, answer))

    def _open(self, key: _Key, request: c.Execute | c.Connect, go: Go | None) -> c.Answer:
        rank = next((rank for rank in self._supervisor.of_ticket(key[0]) if rank.key[1] == key[1]), None)
        if rank is None or rank.status:
            return c.Answer(c.RANK_HAS_ENDED)
        if rank.frozen_at is not None:
            return c.Answer("the rank is frozen", again=True)
        if sum(each.rank is rank for each in self.open.values()) >= MOST_CHANNELS:
            return c.Answer(f"a rank may have {MOST_CHANNELS:,} commands and connections at once")
        try:
            if isinstance(request, c.Connect):
                self.open[key] = Connection(rank, self._poller)
            else:
                execution = ExecChannel(rank, self._poller, self._supervisor, self._driver)
                execution.start(request, StepWorld(self._worlds, rank.start, go, request) if go else None)
                self.open[key] = execution
        except StillStarting as error:
            return c.Answer(str(error), again=True)
        except (NoServer, Unwired) as error:
            return c.Answer(str(error))
        except OSError as error:
            return c.Answer(error.strerror)
        return c.Answer()

    def _close(self, key: _Key) -> None:
        self._expiries.pop(key, None)
        if channel := self.open.pop(key, None):
            channel.close()
            self._closing.append(channel)

    def _keep_guarding(self, execution: ExecChannel) -> None:
        guarded = self._tripwires.pop(execution.rank, Tripwires())
        guarded.take_over(execution.tripwires)
        running = execution.rank in self._supervisor.running
        guarded.trip(group for group in guarded.groups if not (running and _has_members(group)))
        if guarded.groups:
            self._tripwires[execution.rank] = guarded


def _is_stopping(rank: Rank) -> bool:
    """Say whether the rank has had SIGTERM or is about to, as when its gang has run out of time."""
    return bool(rank.halt) or rank.kill_at < math.inf or rank.times_out_at < clock() + _START_SKEW


def _has_members(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
