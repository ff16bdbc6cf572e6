"""This module counts once the pages that a rank's processes share, where no cgroup does so.

The kernel gives a process's proportional share (PSS) only by walking its page tables, which takes seconds
for a large job, and hangs while a driver holds the process's memory map. So it is read on another thread
and within a budget, and between readings the growth of each process is added to its last share.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import NamedTuple

from hirsel.node.keeper.reading import read_field, read_start

_CORE_PART = 0.003
"""The readings take this much of a core, on average."""
_BURST = 0.25
"""They may take this many seconds at once, after a quiet spell or when the node is short."""
_WAIT = 0.3


class Resident(NamedTuple):
    """This is the RAM of one process, with the pages that it shares and without the page cache."""

    anonymous: int
    shared_memory: int
    faults: int
    """A write to a page that was shared by a fork changes this, and neither size."""


@dataclass(slots=True, eq=False)
class RankPages:
    """This is what is known of the RAM of one rank's processes."""

    now: Mapping[int, Resident] = field(default_factory=dict)
    measured: Mapping[int, Resident] = field(default_factory=dict)
    """These are the processes as they were when their shares were last read."""
    measured_at: float = 0.0
    own: dict[int, int] = field(default_factory=dict)
    """By pid, this is its share less its anonymous RAM at that time. A process never read has no share."""

    def update(self, processes: Mapping[int, Resident]) -> None:
        self.now = processes
        self.own = {pid: self.own.get(pid, -each.anonymous) for pid, each in processes.items()}

    @property
    def stale(self) -> bool:
        return len(self.now) > 1 and self.now != self.measured

    @property
    def ram(self) -> int:
        """Return the rank's RAM. Where that is not known exactly, it errs on the low side."""
        sizes = [each.anonymous + each.shared_memory for each in self.now.values()]
        shares = sum(max(0, self.own[pid] + each.anonymous) for pid, each in self.now.items())
        return min(sum(sizes), max([shares, *sizes]))


_Shares = list[tuple[RankPages, Mapping[int, Resident], dict[int, int]]]


class ShareReader:
    """This class refreshes ranks' shares, the longest unread first, for as long as its budget lasts."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "shared-pages")
        self._reading: Future[tuple[_Shares, float]] | None = None
        self._budget, self._budget_at = _BURST, time.monotonic()

    def refresh(self, ranks: list[RankPages], urgent: bool) -> None:
        now = time.monotonic()
        self._budget, self._budget_at = min(_BURST, self._budget + (now - self._budget_at) * _CORE_PART), now
        self._collect()
        stale = sorted((rank for rank in ranks if rank.stale), key=lambda rank: rank.measured_at)
        if self._reading is None and stale and (urgent or self._budget > 0):
            work = [(rank, rank.now) for rank in stale]
            self._reading = self._thread.submit(_read_shares, work, _BURST if urgent else self._budget)
            wait([self._reading], _WAIT)
            self._collect()

    def _collect(self) -> None:
        if self._reading is None or not self._reading.done():
            return
        reading, self._reading = self._reading, None
        shares, seconds = reading.result()
        self._budget -= seconds
        for rank, processes, own in shares:
            rank.measured, rank.measured_at, rank.own = processes, time.monotonic(), own
            rank.update(rank.now)


def _read_shares(
    work: list[tuple[RankPages, Mapping[int, Resident]]], budget: float
) -> tuple[_Shares, float]:
    began, shares = time.thread_time(), _Shares()
    for rank, processes in work:
        own = {pid: share for pid in processes if (share := _share_less_anonymous(pid)) is not None}
        # One that exited meanwhile has left its share to those that were read after it.
        alive = {pid: share for pid, share in own.items() if read_start(f"/proc/{pid}/statm", 2) not in _GONE}
        shares.append((rank, processes, alive))
        if time.thread_time() - began > budget:
            break
    return shares, time.thread_time() - began


_GONE = (b"", b"0 ")


def _share_less_anonymous(pid: int) -> int | None:
    text = read_start(f"/proc/{pid}/smaps_rollup", 4096)
    if (anonymous := read_field(text, b"Anonymous:")) is None:
        return None
    if (share := read_field(text, b"Pss_Anon:")) is None:  # before Linux 5.3, files are not told apart
        files = (read_field(text, b"Rss:") or 0) - anonymous
        share = max(0, (read_field(text, b"Pss:") or 0) - files)
    return (share + (read_field(text, b"Pss_Shmem:") or 0) - anonymous) * 1024
