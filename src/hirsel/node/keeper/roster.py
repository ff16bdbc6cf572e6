"""This module describes a keeper's running ranks to the agent's watchdog, which measures them."""

from __future__ import annotations

import os
from collections.abc import Iterable

from hirsel.node.keeper.rank import Rank
from hirsel.node.launch.protocol import RunningRank, requested_by


def roster(running: Iterable[Rank]) -> tuple[RunningRank, ...]:
    keeper = os.getpid()
    return tuple(_describe(rank, keeper) for rank in running)


def _describe(rank: Rank, keeper: int) -> RunningRank:
    (ticket, number), cgroup = rank.key, rank.leader.cgroup
    millicpus, memory_bytes = requested_by(rank.start, number)
    return RunningRank(
        ticket=ticket,
        rank=number,
        job=rank.start.job,
        keeper=keeper,
        pid=rank.leader.pid,
        mark=rank.leader.mark,
        began=rank.began,
        grace=rank.grace,
        millicpus=millicpus,
        memory_bytes=memory_bytes,
        cgroup=cgroup.path if cgroup and cgroup.controlled else None,
        signal_pid=rank.signal_pid,
    )
