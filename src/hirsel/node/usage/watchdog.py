"""The watchdog follows a node's ranks, reports what they use, and stops jobs when RAM runs short.

It is part of the agent, which alone sees every user's ranks. It asks the controller nothing, so it goes on
while there is no link.
"""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from hirsel.model import messages as m
from hirsel.model.records import Exit, NodeInfo, StopRequest
from hirsel.model.units import GIB
from hirsel.node.inheritance import in_allocation
from hirsel.node.keeper.cgroups import set_cpu_weight
from hirsel.node.keeper.processes import send_signal
from hirsel.node.keeper_router import Keepers
from hirsel.node.launch.protocol import RankSetup, clock, requested_by
from hirsel.node.usage import policy
from hirsel.node.usage.headroom import HeadroomReader
from hirsel.node.usage.meter import Meter, Metered
from hirsel.node.usage.policy import Headroom, JobRam
from hirsel.node.usage.process_table import Key

logger = logging.getLogger(__name__)
T = TypeVar("T")

_CORE_PART = 0.005
"""Readings are spaced so that they take no more of a core than this, up to `_LONGEST_INTERVAL`."""
_LONGEST_INTERVAL = 15.0
_FILL_RATE = 4 * GIB
"""The node's free RAM is read before jobs that take this many bytes a second could have used it up."""
_LONGEST_GRACE = 10.0
_FREEING_TIME = 1.0
"""The RAM of a rank that has gone may take this long to show as free."""
_STUCK_AFTER = 30.0
"""The RAM of a job that has outlived SIGKILL by this long is no longer counted on."""
_OOM_WINDOW = 5.0


@dataclass(slots=True)
class _Stopping:
    """This is an attempt that the watchdog has stopped, and whose RAM it expects back."""

    halt: StopRequest
    ram: int
    kill_at: float


class Watchdog:
    """The watchdog reads the node's free RAM often, and every rank less often or when that is low."""

    def __init__(self, info: NodeInfo, keepers: Keepers, every: float) -> None:
        self.usage: tuple[m.RankUse, ...] = ()
        self._info, self._keepers, self._every = info, keepers, every
        self._ceiling = sys.maxsize if in_allocation() else info.memory_bytes
        """Jobs may use this much together. Whether an allocation's RAM is a limit is the site's choice."""
        self._meter, self._headroom = Meter(), HeadroomReader()
        self._ranks: dict[Key, Metered] = {}
        self._peaks: dict[Key, int] = {}
        """This holds the peak of each rank that has gone, until its exit is reported."""
        self._stopping: dict[int, _Stopping] = {}
        self._killed: dict[Key, StopRequest] = {}
        """This holds why each rank was killed without its keeper, until its exit is reported."""
        self._freeing: list[tuple[float, int]] = []
        self._started = asyncio.Event()
        self._listing: asyncio.Task[None] | None = None
        self._oom_kills, self._oom_at = self._headroom.oom_kills(), 0.0

    def set_limits(self, start: m.Start, setups: dict[int, RankSetup]) -> None:
        """Add to each rank's setup what its cgroup is to enforce."""
        for number, setup in setups.items():
            setup.millicpus, memory_bytes = requested_by(start, number)
            setup.memory_max = memory_bytes if self._info.mem_overrun == "stop" else 0

    def note(self, reports: Iterable[T]) -> list[T]:
        """Take in the keepers' reports, and return them with what the watchdog knows of each exit."""
        noted = []
        for report in reports:
            if isinstance(report, m.Started):
                self._started.set()
            elif isinstance(report, m.Ended):
                report = replace(report, exit=self._explain((report.ticket, report.rank), report.exit))
            noted.append(report)
        return noted

    def _explain(self, key: Key, exit: Exit) -> Exit:
        self._forget(key)
        if (peak := self._peaks.pop(key, 0)) > (exit.peak_ram_bytes or 0):
            exit = replace(exit, peak_ram_bytes=peak)
        if (halt := self._killed.pop(key, None)) and exit.code != 0:
            return replace(exit, halt=exit.halt or halt)
        if exit.code == 128 + signal.SIGKILL and not exit.halt and exit.oom_kills is None:
            self._count_oom_kills()
            return replace(exit, oom_kills=int(abs(exit.at - self._oom_at) < _OOM_WINDOW))
        return exit

    def _count_oom_kills(self) -> None:
        if (count := self._headroom.oom_kills()) > self._oom_kills:
            self._oom_kills, self._oom_at = count, time.time()

    def _forget(self, key: Key) -> None:
        if (gone := self._ranks.pop(key, None)) and gone.peak:
            self._peaks[key] = gone.peak
            self._freeing.append((clock() + _FREEING_TIME, gone.ram))

    async def run(self) -> None:
        while True:
            await self._started.wait()
            try:
                await self._watch_while_ranks_run()
            except Exception:
                logger.exception("could not measure the ranks")
                self._started.set()
                await asyncio.sleep(_LONGEST_INTERVAL)

    async def _watch_while_ranks_run(self) -> None:
        await asyncio.sleep(0.05)  # so that a job's start shares the CPU with nothing
        self._oom_kills, room = self._headroom.oom_kills(), self._headroom.read()
        due, measured, unused = clock() + min(self._every, 0.5), room, self._ceiling
        while self._ranks or self._started.is_set() or self._listing:
            # Between readings, whatever the machine has lost is taken to have gone to the jobs.
            before = min(measured.spare, unused)
            spare = min(room.spare, unused - (measured.free - room.free))
            urgent = spare < (0 if before >= 0 else before - room.reserve // 8)
            if room.critical:
                self._kill_stopping()
            if urgent or clock() >= due:
                cost = await self._measure(urgent)
                measured = room = self._headroom.read()
                spare = min(room.spare, unused := self._unused())
                self._enforce(room, unused)
                interval = min(max(self._every, cost / _CORE_PART), _LONGEST_INTERVAL)
                due = clock() + (min(interval, _FREEING_TIME) if spare < 0 and self._freeing else interval)
                if spare < 0 and self._stopping:
                    due = min(due, clock() + _FREEING_TIME)
            await asyncio.sleep(min(max(min(spare / _FILL_RATE, due - clock()), 0.05), 1.0))
            room = self._headroom.read()
        self.usage = ()

    def _unused(self) -> int:
        """Return what the jobs leave of the RAM that the node offers."""
        return self._ceiling - sum(each.ram for each in self._ranks.values())

    async def _measure(self, urgent: bool) -> float:
        """Read every rank, and return the CPU time that it took."""
        if self._started.is_set() and self._listing is None:
            self._started.clear()
            self._listing = asyncio.create_task(self._list_ranks())
            await asyncio.wait([self._listing], timeout=0.5)  # a user can stop their own keeper
        ranks = list(self._ranks.values())
        had = [each.ram for each in ranks]

        def read() -> float:
            began = time.thread_time()
            self._meter.read(ranks, urgent)
            self._count_oom_kills()
            return time.thread_time() - began

        cost = await asyncio.to_thread(read)
        for each, ram in zip(ranks, had, strict=True):
            if not each.pids and each.key in self._ranks:
                each.ram = ram
                self._forget(each.key)
                self._started.set()  # only its keeper can say that it has gone
        self.usage = tuple(
            m.RankUse(*key, each.ram, each.peak, each.millicpus, len(each.pids))
            for key, each in self._ranks.items()
            if each.pids
        )
        return cost

    async def _list_ranks(self) -> None:
        try:
            ranks, complete = await self._keepers.running_ranks()
            weights: Counter[str] = Counter()
            for rank in ranks:
                if (key := (rank.ticket, rank.rank)) not in self._ranks:
                    self._ranks[key] = Metered(rank, peak=self._peaks.pop(key, 0))
                if rank.cgroup:
                    weights[os.path.dirname(rank.cgroup)] += rank.millicpus
            for folder, millicpus in weights.items():  # or each user would have the same weight
                set_cpu_weight(folder, millicpus)
            if not complete:
                self._started.set()
        finally:
            self._listing = None

    def _enforce(self, room: Headroom, unused: int) -> None:
        now, jobs, node = clock(), self._jobs(), self._info.name
        self._freeing = [(until, ram) for until, ram in self._freeing if until > now]
        self._stopping = {ticket: each for ticket, each in self._stopping.items() if ticket in jobs}
        if self._info.mem_overrun == "warn":
            return
        for each in list(self._ranks.values()) if self._info.mem_overrun == "stop" else ():
            # A child that has yet to call exec has its parent's memory, so one reading proves nothing.
            if each.times_over > 1 and each.rank.ticket not in self._stopping:
                reason = policy.overrun_reason(node, each.peak, each.rank.memory_bytes)
                self._stop(jobs[each.rank.ticket], reason, room)
        coming = sum(
            max(each.ram, jobs[ticket].used)
            for ticket, each in self._stopping.items()
            if now < each.kill_at + _STUCK_AFTER
        )
        others = [job for job in jobs.values() if job.ticket not in self._stopping]
        missing = -room.spare - coming - sum(ram for _, ram in self._freeing)
        for_machine = policy.to_stop(others, missing, room.reserve // 8)
        for job in max(for_machine, policy.to_stop(others, -unused - coming), key=len):
            offered = None if job in for_machine else self._ceiling
            self._stop(job, policy.shortage_reason(node, job, offered), room)

    def _jobs(self) -> dict[int, JobRam]:
        jobs: dict[int, JobRam] = {}
        for each in self._ranks.values():
            ticket, asked = each.rank.ticket, each.rank.memory_bytes
            _, used, requested, excess = jobs.get(ticket) or (0, 0, 0, 0)
            jobs[ticket] = JobRam(
                ticket, used + each.ram, requested + asked, excess + max(0, each.ram - asked)
            )
        return jobs

    def _stop(self, job: JobRam, reason: str, room: Headroom) -> None:
        ranks = [each.rank for each in self._ranks.values() if each.rank.ticket == job.ticket]
        grace = 0.0 if room.critical or not self._keepers.connected else min(ranks[0].grace, _LONGEST_GRACE)
        logger.warning("stopping job %d: %s", ranks[0].job, reason)
        halt = StopRequest("overrun", reason, grace)
        self._stopping[job.ticket] = _Stopping(halt, job.used, clock() + grace)
        self._order(job.ticket, halt)

    def _kill_stopping(self) -> None:
        for ticket, each in self._stopping.items():
            if each.halt.grace:
                each.halt, each.kill_at = replace(each.halt, grace=0.0), min(each.kill_at, clock())
                self._order(ticket, each.halt)

    def _order(self, ticket: int, halt: StopRequest) -> None:
        """Have the keeper stop the attempt. With no grace time, wait for nobody, since it may be unlinked."""
        if self._keepers.connected:
            self._keepers.send([m.Stop(ticket, halt)])
        for each in self._ranks.values() if not halt.grace else ():
            if each.rank.ticket == ticket:
                self._killed[each.key] = halt
                send_signal(each.pids, signal.SIGKILL)
