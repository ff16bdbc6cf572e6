"""Tells which running rank each of the keeper's descendants belongs to."""

from __future__ import annotations

import os
from collections.abc import Sequence

from hirsel.node.keeper import processes
from hirsel.node.keeper.processes import Process
from hirsel.node.keeper.rank import Rank


def families(ranks: Sequence[Rank], running: Sequence[Rank]) -> list[set[int]]:
    """The processes of each of `ranks`, which are among `running`."""
    table, own = processes.all_processes(), os.getpid()
    roots: dict[Rank | None, list[int]] = {}
    for found in table.values():
        if found.parent == own:
            roots.setdefault(_rank_of(found, running), []).append(found.pid)
    return [
        processes.with_descendants(roots.get(rank, []), table)
        | (rank.cgroup.members() if rank.cgroup else set())
        for rank in ranks
    ]


def surely_left_nothing(rank: Rank, running: Sequence[Rank], now: float) -> bool:
    """A quick answer for a short task, from the few processes that were born during its life."""
    if now - rank.began > 1.0 or (born := processes.pids_since(rank.pid)) is None:
        return False
    own, leaders = os.getpid(), {other.pid for other in running}
    unknown = [pid for pid in born if pid not in leaders]
    if any((found := processes.process(pid)) and found.parent == own for pid in unknown):
        return False
    # One that forked and exited just now has left a child beyond the range.
    return not unknown or processes.newest_pid() < born.stop


def identify(pids: Sequence[int], running: Sequence[Rank]) -> dict[int, tuple[int, int]]:
    own, answer = os.getpid(), {}
    for pid in pids:
        found = processes.process(pid)
        while found and found.parent not in (own, 0):
            found = processes.process(found.parent)
        if found and found.parent == own and (rank := _rank_of(found, running)):
            answer[pid] = rank.key
    return answer


def _rank_of(child: Process, running: Sequence[Rank]) -> Rank | None:
    for rank in running:
        if rank.pid == child.pid and rank.status is None:
            return rank
    for mark in processes.marks_of(child.pid):
        for rank in running:
            if rank.mark == mark:
                return rank
            if rank.mark >> 32 << 32 == mark:  # the keeper's own helpers have the base of all marks
                return None
    for rank in running:
        if rank.pid == child.session or (rank.cgroup and child.pid in rank.cgroup.members()):
            return rank
    # It shed every mark, so it goes with the last of the ranks that it could have come from.
    older = [rank for rank in running if rank.birth <= child.birth]
    return older[0] if len(older) == 1 else None
