"""This module reaps running ranks, keeps their time limits, and stops and freezes them.

A rank has ended only when its last descendant has.
"""

from __future__ import annotations

import math
import os
import signal
import time
from collections.abc import Callable, Sequence
from itertools import chain

from hirsel.model.records import StopRequest
from hirsel.model.units import format_duration
from hirsel.node.keeper.driver import Driver
from hirsel.node.keeper.rank import Rank, Status
from hirsel.node.keeper.savers import Savers
from hirsel.node.launch.protocol import clock

LEFTOVER_GRACE = 5.0
"""This is the most time given to processes that a rank leaves behind when it exits by itself."""
_KILL_AGAIN = 0.2
_SETTLE = 1.0
"""A rank that died of SIGTERM is reported only after this many seconds.

Slurm and systemd signal every process in turn, so the keeper's own SIGTERM may be about to come.
"""
_SIGCONT_WINDOW = 5.0
"""Slurm sends SIGCONT before SIGTERM. For this long after it, even an exit with 0 may be due to SIGTERM."""


class Supervisor:
    """The supervisor owns the running ranks, and acts on their processes only through the driver.

    Listing processes costs as much for one rank as for all, so stops are gathered until the next step.
    """

    def __init__(self, driver: Driver, savers: Savers) -> None:
        self._driver, self._savers = driver, savers
        self.running: list[Rank] = []
        self.on_exit: dict[int, Callable[[int], None]] = {}
        """This holds, by pid, what to call with the wait status of a child that is not a rank's leader."""
        self.continued_at = -math.inf
        self._by_ticket: dict[int, list[Rank]] = {}
        self._unreaped: dict[int, Rank] = {}
        self._stopping: dict[Rank, float] = {}
        """This holds the grace time of each rank that has been stopped but not yet signalled."""
        self._reaped = False
        """A child has been reaped since the last look for ranks that have ended."""

    def add(self, rank: Rank) -> None:
        self.running.append(rank)
        self._by_ticket.setdefault(rank.key[0], []).append(rank)
        self._unreaped[rank.leader.pid] = rank

    def of_ticket(self, ticket: int) -> list[Rank]:
        return list(self._by_ticket.get(ticket, ()))

    def next_deadline(self) -> float:
        if self._reaped or self._stopping:
            return 0.0
        return min((rank.next_deadline for rank in self.running), default=math.inf)

    def stop(self, ranks: Sequence[Rank], halt: StopRequest) -> None:
        for rank in ranks:
            # One that has already exited keeps its own status.
            if rank.status is None and not self._reap(rank.leader.pid):
                rank.halt = rank.halt or halt
            self._stopping[rank] = min(halt.grace, self._stopping.get(rank, math.inf))

    def step(self) -> list[Rank]:
        """Do what is due, and return the ranks that have ended."""
        while self._reap():
            pass
        reaped, self._reaped, now = self._reaped, False, clock()
        for rank in self.running:
            if 0 < rank.settles_at <= now or (rank.settles_at and rank.halt):
                rank.settles_at, reaped = 0.0, True
        exited = (rank for rank in self.running if rank.status and not rank.settles_at)
        left, ended = self._processes([rank for rank in exited if reaped or rank.kill_at <= now]), []
        for rank in left:
            if not left.get(rank):
                ended.append(rank)
                self._remove(rank)
            elif rank.kill_at == math.inf:
                self._stopping.setdefault(rank, min(rank.grace, LEFTOVER_GRACE))
        saved = []
        for rank in self.running:
            if rank.start.signal and rank.signal_at <= now and rank not in self._stopping:
                rank.signalled = True
                batch = rank.start.command and rank.start.command.batch
                if batch and batch.signal_steps:
                    rank.signal_steps(rank.start.signal[0])
                elif not (batch and rank.key[1]):  # its other ranks only hold their nodes
                    self._driver.signal(rank, {rank.leader.pid}, rank.start.signal[0])
            if rank.times_out_at <= now and rank.time_limit is not None and rank not in self._stopping:
                limit = format_duration(rank.time_limit)
                self.stop([rank], StopRequest("time", f"it reached its time limit of {limit}", rank.grace))
            if rank.save and rank.save.look_at <= now and self._savers.is_over(rank.save, now):
                saved.append(rank)
        for rank, pids in self._processes(saved).items():
            assert rank.save is not None
            self._driver.signal(rank, rank.save.still_to_signal(pids), signal.SIGTERM)
            rank.save = None
        self._terminate()
        now = clock()
        overdue = [rank for rank in self.running if rank.kill_at <= now]
        self._signal(overdue, signal.SIGKILL)
        for rank in overdue:
            rank.kill_at = now + _KILL_AGAIN
        return ended

    def freeze(self) -> None:
        """Halt every rank that the controller may start again elsewhere, even if someone has continued it."""
        ranks = [rank for rank in self.running if rank.start.requeue]
        stopped: set[int] = set()
        # A process may fork between being found and being stopped.
        while not stopped.issuperset(chain(*(found := self._processes(ranks)).values())):
            for rank, pids in found.items():
                self._driver.signal(rank, pids - stopped, signal.SIGSTOP)
                stopped |= pids
        for rank in ranks:
            rank.frozen_at = rank.frozen_at or clock()

    def thaw(self) -> None:
        ranks = [rank for rank in self.running if rank.frozen_at is not None]
        # One that is about to be killed must not run for even a moment.
        self._signal([rank for rank in ranks if rank.kill_at > clock() + _KILL_AGAIN], signal.SIGCONT)
        for rank in ranks:
            rank.frozen_for += clock() - (rank.frozen_at or 0.0)
            rank.frozen_at = None

    def _terminate(self) -> None:
        """Send SIGTERM to the ranks that have been stopped since the last step, and set when to kill them."""
        stopping, self._stopping = self._stopping, {}
        fresh = [rank for rank, grace in stopping.items() if grace > 0 and rank.kill_at == math.inf]
        for rank, pids in self._processes(fresh).items():
            rank.save = self._savers.find(pids, clock(), rank.leader.savers_lock)
            self._driver.signal(rank, rank.save.signalled if rank.save else pids, signal.SIGTERM)
            if rank.frozen_at is None:  # a stopped process acts on no signal until it is continued
                self._driver.signal(rank, pids, signal.SIGCONT)
        for rank, grace in stopping.items():
            rank.kill_at = min(rank.kill_at, clock() + grace)

    def _processes(self, ranks: Sequence[Rank]) -> dict[Rank, set[int]]:
        return self._driver.processes(ranks, self.running) if ranks else {}

    def _signal(self, ranks: Sequence[Rank], number: int) -> None:
        for rank, pids in self._processes(ranks).items():
            self._driver.signal(rank, pids, number)

    def _remove(self, rank: Rank) -> None:
        self.running.remove(rank)
        self._stopping.pop(rank, None)
        self._by_ticket[rank.key[0]].remove(rank)
        if not self._by_ticket[rank.key[0]]:
            del self._by_ticket[rank.key[0]]
        self._driver.release(rank)

    def _reap(self, pid: int = -1) -> bool:
        """Take the status of this child, or by default of any, and say whether one had exited."""
        try:
            pid, wait_status, usage = os.wait4(pid, os.WNOHANG)
        except ChildProcessError:
            return False
        if rank := self._unreaped.pop(pid, None):
            rank.status = Status(time.time(), wait_status, usage)
            if not rank.halt and clock() < self.continued_at + _SIGCONT_WINDOW:
                rank.settles_at = self.continued_at + _SIGCONT_WINDOW + _SETTLE
            elif not rank.halt and os.waitstatus_to_exitcode(wait_status) in (-15, 128 + 15):
                rank.settles_at = clock() + _SETTLE
        if tell := self.on_exit.pop(pid, None):
            tell(wait_status)
        self._reaped |= pid != 0
        return pid != 0
