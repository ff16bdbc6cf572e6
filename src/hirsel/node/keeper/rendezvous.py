"""This module notices a gang whose ranks never connect to each other, and so each work alone.

It watches rank 0, which hosts the rendezvous. A closed connection stays in the kernel's table for a minute,
which is longer than the time between two looks, so even a brief meeting on `MASTER_PORT` is seen.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from hirsel.model.messages import Warned
from hirsel.node.keeper.driver import Driver
from hirsel.node.keeper.processes import has_loaded
from hirsel.node.keeper.rank import Rank
from hirsel.node.launch.protocol import clock

NEVER_MET = (
    "its ranks never met, so each works alone: if they are to train one model, have the script call "
    "init_process_group, or leave devices and strategy out of Lightning's Trainer"
)
_FRAMEWORK = re.compile(rb"/(libtorch|jaxlib/|libtensorflow)")
_SHORTEST_GAP, _LONGEST_GAP = 0.25, 20.0
_TIME_TO_MEET = 60.0
_TRIVIAL = 5.0
"""A shorter job that loads no framework, such as `hostname` on each node, is not expected to meet."""
_LISTENING = "0A"


@dataclass(slots=True)
class _Watched:
    port: int
    look_at: float
    has_framework: bool = False


class RendezvousWatch:
    """This class looks at each gang's rank 0, ever less often, until it has met the others."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._watched: dict[Rank, _Watched] = {}

    def watch(self, rank: Rank, port: int) -> None:
        if not rank.start.mpi:
            self._watched[rank] = _Watched(port, clock() + _SHORTEST_GAP)

    def next_deadline(self) -> float:
        return min((each.look_at for each in self._watched.values()), default=math.inf)

    def step(self, running: Sequence[Rank]) -> list[Warned]:
        """Return new warnings. An empty one takes back the last, as the ranks have met after all."""
        now, news = clock(), list[Warned]()
        if self.next_deadline() > now:
            return news
        due = [rank for rank, each in self._watched.items() if each.look_at <= now + _SHORTEST_GAP / 2]
        processes, (ports, listeners) = self._driver.processes(due, running), _tcp_sockets()
        for rank in due:
            watched, age = self._watched[rank], now - rank.began - rank.frozen_for
            watched.look_at = now + min(max(_SHORTEST_GAP, age / 10), _LONGEST_GAP)
            watched.has_framework = watched.has_framework or has_loaded(processes[rank], _FRAMEWORK)
            # A script may choose a port of its own, or meet through a file and then listen.
            if watched.port in ports or not listeners.isdisjoint(_open_files(processes[rank])):
                del self._watched[rank]
                if rank.warning == NEVER_MET:
                    rank.warning = ""
                    news.append(Warned(rank.key[0], ""))
            elif age > _TIME_TO_MEET and rank.warning is None:
                rank.warning = NEVER_MET
                news.append(Warned(rank.key[0], NEVER_MET))
        return news

    def rank_ended(self, rank: Rank) -> None:
        """Take a last look. A rank that failed may simply not have got as far as meeting."""
        if (watched := self._watched.pop(rank, None)) is None or rank.warning not in (None, NEVER_MET):
            return
        succeeded = rank.status is not None and rank.status.wait_status == 0 and not rank.halt
        if rank.warning or (succeeded and (watched.has_framework or clock() - rank.began > _TRIVIAL)):
            rank.warning = "" if watched.port in _tcp_sockets()[0] else NEVER_MET


def _tcp_sockets() -> tuple[set[int], set[str]]:
    """Return the ports at either end of every TCP socket, and the names of the sockets that listen."""
    ports, listeners = set[int](), set[str]()
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as file:
            for fields in map(str.split, file.readlines()[1:]):
                ports.update(int(address.rpartition(":")[2], 16) for address in fields[1:3])
                if fields[3] == _LISTENING:
                    listeners.add(f"socket:[{fields[9]}]")
    return ports, listeners


def _open_files(pids: Collection[int]) -> Iterator[str]:
    for pid in pids:
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    yield os.readlink(f"/proc/{pid}/fd/{descriptor}")
