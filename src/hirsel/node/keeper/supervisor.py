"""Watches over running ranks: reaps them, keeps their time limits, stops and freezes them.

A rank has ended only when its last descendant has.
"""

from __future__ import annotations

import math
import os
import signal
import time
from collections.abc import Callable, Sequence

from hirsel.model.records import StopRequest
from hirsel.model.units import format_duration
from hirsel.node.keeper.process_tree import families, surely_left_nothing
from hirsel.node.keeper.processes import send_signal
from hirsel.node.keeper.rank import Rank, Status
from hirsel.node.keeper.savers import Savers
from hirsel.node.launch.protocol import clock

LEFTOVER_GRACE = 5.0
"""The most time given to processes that a rank leaves behind when it exits by itself."""
_KILL_AGAIN = 0.2
_SETTLE = 1.0
"""Slurm and systemd send SIGTERM to every process in turn, so the keeper's own may be about to come."""
_HERALD = 5.0
"""Slurm sends SIGCONT to them all first. So soon after it, even an exit with 0 may be due to SIGTERM."""


class Supervisor:
    def __init__(self, savers: Savers) -> None:
        self._savers = savers
        self.running: list[Rank] = []
        self.on_exit: dict[int, Callable[[], None]] = {}
        """For children that are no ranks, by pid."""
        self.continued_at = -math.inf
        self._reaped = False
        """A child has been reaped since the last look for ranks that have ended."""

    def of_ticket(self, ticket: int) -> list[Rank]:
        return [rank for rank in self.running if rank.key[0] == ticket]

    def next_deadline(self) -> float:
        if self._reaped:
            return 0.0
        return min((rank.next_deadline for rank in self.running), default=math.inf)

    def stop(self, ranks: Sequence[Rank], halt: StopRequest) -> None:
        self._reap()  # one that has already exited keeps its own status
        for rank in ranks:
            if rank.status is None and rank.halt is None:
                rank.halt = halt
        self._terminate(ranks, halt.grace)

    def step(self) -> list[Rank]:
        """Do what is due, and return the ranks that have ended."""
        self._reap()
        reaped, self._reaped, now = self._reaped, False, clock()
        ended = []
        for rank in self.running:
            if 0 < rank.settles_at <= now or (rank.settles_at and rank.halt):
                rank.settles_at, reaped = 0.0, True
        exited = (rank for rank in self.running if rank.status and not rank.settles_at)
        lingering = [rank for rank in exited if reaped or rank.kill_at <= now]
        doubtful = [rank for rank in lingering if not surely_left_nothing(rank, self.running, now)]
        left = dict(zip(doubtful, families(doubtful, self.running), strict=True)) if doubtful else {}
        for rank in lingering:
            if not left.get(rank):
                ended.append(rank)
            elif rank.kill_at == math.inf:
                self._terminate([rank], min(rank.grace, LEFTOVER_GRACE))
        for rank in ended:
            self.running.remove(rank)
            if rank.cgroup:
                rank.cgroup.remove()
        for rank in self.running:
            if rank.start.signal and rank.signal_at <= now:
                rank.signalled = True
                send_signal([rank.pid], rank.start.signal[0])
            if rank.times_out_at <= now and rank.time_limit is not None:
                limit = format_duration(rank.time_limit)
                self.stop([rank], StopRequest("time", f"it reached its time limit of {limit}", rank.grace))
            if (save := rank.save) and save.look_at <= now and self._savers.is_over(save, now):
                rank.save = None
                send_signal(save.still_to_signal(families([rank], self.running)[0]), signal.SIGTERM)
        if overdue := [rank for rank in self.running if rank.kill_at <= now]:
            self._signal(overdue, signal.SIGKILL)
            for rank in overdue:
                rank.kill_at = now + _KILL_AGAIN
                if rank.cgroup:
                    rank.cgroup.kill()
        return ended

    def freeze(self) -> None:
        """Halt every rank that the controller may start again elsewhere, even if someone has continued it."""
        ranks = [rank for rank in self.running if rank.start.requeue]
        stopped: set[int] = set()
        # A process may fork between being found and being stopped.
        while ranks and (moving := set().union(*families(ranks, self.running)) - stopped):
            send_signal(moving, signal.SIGSTOP)
            stopped |= moving
        for rank in ranks:
            rank.frozen_at = rank.frozen_at or clock()

    def thaw(self) -> None:
        ranks = [rank for rank in self.running if rank.frozen_at is not None]
        # One that is about to be killed must not run for even a moment.
        self._signal([rank for rank in ranks if rank.kill_at > clock() + _KILL_AGAIN], signal.SIGCONT)
        for rank in ranks:
            rank.frozen_for += clock() - (rank.frozen_at or 0.0)
            rank.frozen_at = None

    def _terminate(self, ranks: Sequence[Rank], grace: float) -> None:
        if grace > 0 and (fresh := [rank for rank in ranks if rank.kill_at == math.inf]):
            for rank, family in zip(fresh, families(fresh, self.running), strict=True):
                rank.save = self._savers.find(family, clock())
                _signal_family(rank, rank.save.signalled if rank.save else family, signal.SIGTERM)
            # A stopped process acts on no signal until it is continued.
            self._signal([rank for rank in fresh if rank.frozen_at is None], signal.SIGCONT)
        for rank in ranks:
            rank.kill_at = min(rank.kill_at, clock() + grace)

    def _signal(self, ranks: Sequence[Rank], number: int) -> None:
        for rank, family in zip(ranks, families(ranks, self.running) if ranks else (), strict=True):
            _signal_family(rank, family, number)

    def _reap(self) -> None:
        while True:
            try:
                pid, wait_status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                pid = 0
            if not pid:
                break
            self._reaped = True
            for rank in self.running:
                if rank.pid == pid and rank.status is None:
                    rank.status = Status(time.time(), wait_status, usage)
                    if not rank.halt and clock() < self.continued_at + _HERALD:
                        rank.settles_at = self.continued_at + _HERALD + _SETTLE
                    elif not rank.halt and os.waitstatus_to_exitcode(wait_status) in (-15, 128 + 15):
                        rank.settles_at = clock() + _SETTLE
            if tell := self.on_exit.pop(pid, None):
                tell()


def _signal_family(rank: Rank, pids: set[int], number: int) -> None:
    """The first process goes first, so that it hears of the signal before it sees a child die."""
    send_signal([*pids & {rank.pid}, *pids - {rank.pid}], number)
