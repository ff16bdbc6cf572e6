"""This module measures each rank's RAM, CPU use and processes, from its cgroup or else from /proc."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from hirsel.node.keeper.cgroups import Cgroup
from hirsel.node.keeper.reading import read_field, read_start
from hirsel.node.launch.protocol import RunningRank, clock
from hirsel.node.usage.process_table import Key, ProcessTable
from hirsel.node.usage.shared_pages import RankPages, ShareReader

_SHORTEST_SPAN = 0.4
"""CPU time is counted in ticks, so its rate over fewer seconds than this would be mostly noise."""


@dataclass(slots=True, eq=False)
class Metered:
    """This is a rank with its latest readings."""

    rank: RunningRank
    ram: int = 0
    peak: int = 0
    millicpus: int = 0
    pids: Sequence[int] = ()
    times_over: int = 0
    """This many readings in a row have found it over its `--mem`."""
    pages: RankPages = field(default_factory=RankPages)
    cpu_seconds: float = 0.0
    cpu_read_at: float = 0.0

    @property
    def key(self) -> Key:
        return self.rank.ticket, self.rank.rank

    def note_cpu(self, seconds: float, before: float, after: float) -> None:
        """Take in a CPU time that was read between two moments. A slow reading never inflates the rate."""
        if (span := after - (self.cpu_read_at or self.rank.began)) >= _SHORTEST_SPAN:
            self.millicpus = max(0, round((seconds - self.cpu_seconds) / span * 100) * 10)
            self.cpu_seconds, self.cpu_read_at = seconds, before

    def note_ram(self, ram: int) -> None:
        self.ram, self.peak = ram, max(self.peak, ram)
        self.times_over = self.times_over + 1 if 0 < self.rank.memory_bytes < ram else 0


class Meter:
    """The meter takes one reading of all ranks at a time. It blocks, so the agent calls it on a thread."""

    def __init__(self) -> None:
        self._table, self._shares = ProcessTable(), ShareReader()

    def read(self, ranks: Sequence[Metered], urgent: bool = False) -> None:
        plain = [each for each in ranks if not each.rank.cgroup]
        before, found, after = clock(), self._table.read([each.rank for each in plain]), clock()
        for each in plain:
            members = found[each.key]
            each.pages.update({pid: one.resident for pid, one in members.items() if one.resident})
            each.pids = list(each.pages.now)
            each.note_cpu(sum(one.cpu_seconds for one in members.values()), before, after)
        self._shares.refresh([each.pages for each in plain], urgent)
        for each in ranks:
            if each.rank.cgroup:
                _read_cgroup(each, each.rank.cgroup)
            else:
                each.note_ram(each.pages.ram)


def _read_cgroup(each: Metered, path: str) -> None:
    stat = read_start(f"{path}/memory.stat", 8192)
    each.note_ram((read_field(stat, b"anon") or 0) + (read_field(stat, b"shmem") or 0))
    before, cpu_stat, after = clock(), read_start(f"{path}/cpu.stat", 64), clock()
    each.note_cpu((read_field(cpu_stat, b"usage_usec") or 0) / 1e6, before, after)
    each.pids = list(Cgroup(path).members())
